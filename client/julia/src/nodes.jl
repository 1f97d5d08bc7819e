# Node, the tree that stands between Julia's values and libckpt, and the dotted keys of its nodes.
#
# A save goes from values to Nodes (encode.jl) to libckpt (state.jl). A load goes from libckpt to
# Nodes (stored.jl), and then to values: by decode.jl without a template, and by match.jl and
# rebuild.jl with one. The template, `like` in the code, is the state whose types the result has.

"What a tensor holds. `fields` describes elements that are structs; see `field_layout`."
struct Elements
    dtype::String
    size::Int
    fields::Any
end

@kwdef mutable struct Node
    kind::Kind
    type::String = ""
    value::Any = nothing # a scalar, or a tensor's elements in host memory
    key::Union{Node,Nothing} = nothing
    children::Vector{Node} = Node[]
    notes::Dict{String,Node} = Dict{String,Node}()
    tie::Int = 0 # nodes with one value other than 0 stand for the very same object
    elements::Union{Elements,Nothing} = nothing
    shape::Vector{Int} = Int[]
    handle::Handle = C_NULL # in an open checkpoint
end

const NAMED_TUPLE = "Core.NamedTuple"

# An array whose elements are no fixed run of bytes is stored as the Python package stores one:
# an object with the fields "shape", "dtype" and "items", the last in row-major order.
const BOXED_ARRAY = "numpy.ndarray"

is_sequence(node::Node) = LIST <= node.kind <= SET
is_keyed(node::Node) = DICT <= node.kind <= OBJECT

"A type's full name without its parameters. It does not depend on what the caller has imported."
type_name(T) = string(join(fullname(parentmodule(T)), '.'), '.', nameof(T))

"A key's value without its type, so that Julia's :a and Python's string a are the same name."
function plain_name(key::Node)
    key.kind == BYTES && return codeunits(key.value)
    key.kind < LIST && return key.value
    names = Any[plain_name(child) for child in key.children]
    return key.kind == SET ? Set(names) : Tuple(names)
end

"A child's key, or else its position. Positions count from 0, as in the keys that `ckpt` prints."
child_name(child::Node, index::Int) = child.key === nothing ? index - 1 : plain_name(child.key)

function child_named(node::Node, name::String)
    index = findfirst(child -> isequal(child_name(child, 0), name), node.children)
    return index === nothing ? nothing : node.children[index]
end

subkey(path::String, name) = isempty(path) ? string(name) : string(path, '.', name)
quoted(path::String) = isempty(path) ? "the state" : "\"$path\""

"The patterns of `skip=`, for one walk of a state. libckpt has the rules; see docs/keys.md."
struct Patterns
    texts::Vector{String}
    pointers::Vector{Ptr{UInt8}} # into `texts`
    seen::Vector{UInt8} # libckpt's record of what each pattern has matched
end

function Patterns(texts::Vector{String}=String[])
    for text in texts
        checked(() -> @ccall libckpt.ckpt_check_pattern(text::Cstring)::Cint)
    end
    return Patterns(texts, Ptr{UInt8}[pointer(text) for text in texts], zeros(UInt8, length(texts)))
end

Base.convert(::Type{Patterns}, texts::Vector{String}) = Patterns(texts)

"Whether a pattern matches the key or a key above it. Throws if a pattern proves ambiguous."
function is_skipped(patterns::Patterns, path::String)
    (isempty(path) || isempty(patterns.texts)) && return false
    # C would cut the key at a NUL. These bytes stand in, and never occur in UTF-8.
    key = '\0' in path ? replace(path, '\0' => "\xc0\x80") : path
    match_key() = GC.@preserve patterns @ccall libckpt.ckpt_match_key(
        patterns.pointers::Ptr{Ptr{UInt8}}, length(patterns.texts)::Csize_t, key::Cstring,
        patterns.seen::Ptr{UInt8},
    )::Cint
    status = match_key()
    # `checked` is too slow for every key, so only a failure is repeated under it, to be thrown.
    status < 0 && checked(match_key)
    return status > 0
end

"Whether `===` on this value means that it is shared, rather than merely equal."
has_identity(value) =
    value isa AbstractArray ? !isbits(value) : ismutable(value) && !is_scalar(value)

"The keys and values of a tuple, a named tuple or a struct."
function fields_of(value)
    T = typeof(value)
    name(i) = value isa Tuple ? i - 1 : String(fieldname(T, i))
    return Pair{Any,Any}[
        Pair{Any,Any}(name(i), getfield(value, i)) for i in 1:nfields(value) if isdefined(value, i)
    ]
end
