# Converts between the element types of Julia's arrays and the dtypes that checkpoints name.

"""
    Raw{dtype,N}

An element of a dtype that Julia lacks, such as `:bfloat16`, as its `N` bytes. It is saved as that
dtype again. `reinterpret` gives the bits, and `Float32` the value of a bfloat16.
"""
struct Raw{dtype,N}
    bytes::NTuple{N,UInt8}
end

Base.Float32(x::Raw{:bfloat16,2}) = reinterpret(Float32, (0x00, 0x00, x.bytes...))

const DTYPES = Dict{DataType,String}(
    (T => lowercase(string(T)) for T in (Bool, Base.BitInteger_types..., values(FLOATS)...))...,
    (T => "complex$(8 * sizeof(T))" for T in values(COMPLEXES))...,
    Char => "Core.Char",
)
const ELEMENT_TYPES = Dict{String,DataType}(name => T for (T, name) in DTYPES)

is_tensor(value) = value isa AbstractArray && isbitstype(eltype(value)) && sizeof(eltype(value)) > 0

holds_pointer(T) = T <: Union{Ptr,Core.LLVMPtr} || any(holds_pointer, collect(Any, fieldtypes(T)))

function elements_of(T)
    haskey(DTYPES, T) && return Elements(DTYPES[T], sizeof(T), nothing)
    T <: Raw && return Elements(String(T.parameters[1]), sizeof(T), nothing)
    isprimitivetype(T) || return Elements("struct$(8 * sizeof(T))", sizeof(T), field_layout(T))
    # BFloat16s.jl defines its own on processors where it does not use Core's.
    bfloat = nameof(T) == :BFloat16 && sizeof(T) == 2
    return Elements(bfloat ? "bfloat16" : type_name(T), sizeof(T), nothing)
end

"""
Describes how a struct's fields lie in memory, so that it can be loaded without its type: a dtype's
name, or a tuple or named tuple of such descriptions.
"""
function field_layout(T)
    haskey(DTYPES, T) && return DTYPES[T]
    isprimitivetype(T) && return "uint$(8 * sizeof(T))"
    layouts = Tuple(Any[field_layout(F) for F in fieldtypes(T)])
    return T <: Tuple ? layouts : NamedTuple{fieldnames(T)}(layouts)
end

function layout_type(layout)
    layout isa String && return ELEMENT_TYPES[layout]
    types = Any[layout_type(field) for field in layout::Union{Tuple,NamedTuple}]
    layout isa Tuple && return Tuple{types...}
    complex = keys(layout) == (:re, :im) && types[1] == types[2] && types[1] <: Real
    return complex ? Complex{types[1]} : NamedTuple{keys(layout),Tuple{types...}}
end

"The element type of an array that is loaded without a template."
function element_type(elements::Elements)
    T = attempt(() -> layout_type(something(elements.fields, elements.dtype)))
    T !== nothing && sizeof(T) == elements.size && return T
    return Raw{Symbol(elements.dtype),elements.size}
end

function spell(elements::Elements, shape)
    fields = elements.fields === nothing ? "" : replace(repr(elements.fields), '"' => "")
    return "$(elements.dtype)$fields[$(join(shape, ", "))]"
end
