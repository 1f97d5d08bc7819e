# libckpt: where it is, its structs as ckpt.h has them, and how to make a call that may block.

const Handle = Ptr{Cvoid}

# The library's path. Each `@ccall libckpt.f()` reads it once, at its first call, and by then the
# constructor of Run has called `open_library`.
global libckpt::String = ""

function open_library()
    isempty(libckpt) || return
    given = get(ENV, "CKPT_LIBRARY", "")
    name = isempty(given) ? "libckpt.so.0" : given
    try
        dlopen(name)
    catch cause
        advice =
            isempty(given) ? "install ckptd, or set CKPT_LIBRARY to the path of libckpt.so" :
            "CKPT_LIBRARY must be the path of libckpt.so"
        throw(Failed("$(replace(sprint(showerror, cause), '\n' => ": ")); $advice"))
    end
    global libckpt = name
    return
end

@enum Kind::Cint begin
    NONE
    BOOL
    INT
    BIGINT
    FLOAT
    COMPLEX
    STRING
    BYTES
    TENSOR
    LIST
    TUPLE
    SET
    DICT
    OBJECT
    CODE
    CYCLE
end

const TREE_DEPTH_MAX = 256

@kwdef struct CClientOptions
    size::Csize_t = sizeof(CClientOptions)
    socket::Ptr{UInt8}
    store::Ptr{UInt8}
    daemon_program::Ptr{UInt8} = C_NULL
    staging_bytes::UInt64
    copy_threads::UInt32 = 0
    inline_frames::Bool = false
    timeout_ms::Int64 = 0
    mirror::Ptr{UInt8}
end

@kwdef struct CTensor
    size::Csize_t = sizeof(CTensor)
    dtype::Ptr{UInt8}
    element_size::UInt32
    dims::UInt32
    shape::Ptr{Int64}
    strides::Ptr{Int64}
    data::Ptr{Cvoid}
    start::Ptr{Int64} = C_NULL
    global_shape::Ptr{Int64} = C_NULL
    cuda::Bool = false
    cuda_stream::Ptr{Cvoid} = C_NULL
end

struct CMetric
    name::Ptr{UInt8}
    value::Float64
end

struct CPair
    name::Ptr{UInt8}
    value::Ptr{UInt8}
end

"An array in a C struct, where ckpt.h has two fields: a pointer and then a count."
struct CSpan{T}
    items::Ptr{T}
    count::Csize_t
end

@kwdef struct CSaveOptions
    size::Csize_t = sizeof(CSaveOptions)
    metrics::CSpan{CMetric}
    meta::CSpan{CPair}
    versions::CSpan{CPair}
    tags::CSpan{Ptr{UInt8}}
    policy::CSpan{CPair}
    timeout_ms::Int64
    after_id::Int64 = 0
    rank::UInt32 = 0
    ranks::UInt32 = 0
    id::Int64 = 0
    uuid::Ptr{UInt8} = C_NULL
    writer::Ptr{UInt8} = C_NULL
    restart::Bool
    adopt::Bool
    lineage::Handle
end

@kwdef struct CLineageOptions
    size::Csize_t = sizeof(CLineageOptions)
    script::Ptr{UInt8}
    program::Ptr{UInt8} = C_NULL
    by_folder::Bool = false
end

@enum Event::Cint RESUMED LOADED FOUND_NOTHING FOUND_ELSEWHERE

@kwdef struct COpenOptions
    size::Csize_t = sizeof(COpenOptions)
    unthinned::Bool
    timeout_ms::Int64
    remote::Ptr{UInt8} = C_NULL
    remote_only::Bool = false
    partial::Bool = false
    rank::UInt32 = 0
    ranks::UInt32 = 0
    keep_best::Ptr{UInt8}
end

struct CInfo
    id::Int64
    step::Int64
    time::Float64
    complete::Bool
    healthy::Bool
    thinned::Bool
    logical_bytes::UInt64
    metrics::CSpan{CMetric}
    tags::CSpan{Ptr{UInt8}}
    json::Ptr{UInt8}
    uuid::Ptr{UInt8}
    ranks::UInt32
    parts::CSpan{UInt32}
    abandoned::Bool
    damaged::Bool
end

mutable struct CNodeInfo
    size::Csize_t
    kind::Kind
    type::Ptr{UInt8}
    key::Handle
    next::Handle
    notes::Handle
    first::Handle
    child_count::Csize_t
    integer::Int64
    real::Float64
    imaginary::Float64
    text::Ptr{UInt8}
    text_size::Csize_t
    dtype::Ptr{UInt8}
    element_size::UInt32
    dims::UInt32
    shape::Ptr{Int64}
    tie::Int64
    nan_count::UInt64

    CNodeInfo() = new(sizeof(CNodeInfo))
end

items_of(span::CSpan) = [unsafe_load(span.items, i) for i in 1:span.count]

"Owns what C structs point at. The pointers are valid while the Pins are `GC.@preserve`d."
struct Pins
    objects::Vector{Any}
end

Pins() = Pins([])

function pin(pins::Pins, object::Union{String,Vector})
    push!(pins.objects, object)
    return pointer(object)
end

pin(::Pins, ::Nothing) = Ptr{UInt8}(C_NULL)
pin_span(pins::Pins, items::Vector{T}) where {T} = CSpan{T}(pin(pins, items), length(items))

function c_text(text, what::String)
    text isa Union{AbstractString,Symbol} ||
        throw(Invalid("$what must be a string, not $(repr(text))"))
    '\0' in String(text) && throw(Invalid("$what cannot hold a NUL: $(repr(text))"))
    return String(text)
end

"libckpt calls this while it waits. A pending Ctrl-C is caught here, so as not to unwind C."
function interrupt_pending()
    try
        reenable_sigint(Returns(nothing))
        return false
    catch
        return true
    end
end

set_interrupt(check::Ptr{Cvoid}) = @ccall libckpt.ckpt_set_interrupt(check::Ptr{Cvoid})::Bool

"""
Runs `call`, one `@ccall gc_safe=true` that gives a status, and throws its failure.

libckpt keeps the interrupt check and the last error for each thread. So nothing here may yield,
which could move the task to another thread, and no finalizer may enter the library meanwhile.
"""
function checked(@nospecialize(call))
    disable_sigint() do
        GC.enable_finalizers(false)
        try
            set_interrupt(@cfunction(interrupt_pending, Bool, ()))
            status = call()::Cint
            set_interrupt(C_NULL) && throw(InterruptException())
            status == 0 && return
            message = unsafe_string(@ccall libckpt.ckpt_last_error()::Cstring)
            throw(get(ERRORS, -status, Failed)(message))
        finally
            set_interrupt(C_NULL)
            GC.enable_finalizers(true)
        end
    end
    return
end
