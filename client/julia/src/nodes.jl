# The tree that stands between Julia's values and libckpt's nodes, and the keys of its nodes.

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

"Without parameters, and the same whatever the caller has imported."
type_name(T) = string(join(fullname(parentmodule(T)), '.'), '.', nameof(T))

"A key without its classes, by which a symbol finds a string from Python."
function plain_name(key::Node)
    key.kind == BYTES && return codeunits(key.value)
    key.kind < LIST && return key.value
    names = Any[plain_name(child) for child in key.children]
    return key.kind == SET ? Set(names) : Tuple(names)
end

"Positions count from 0, as in the keys that `ckpt` prints."
child_name(child::Node, index::Int) = child.key === nothing ? index - 1 : plain_name(child.key)

function child_named(node::Node, name::String)
    index = findfirst(child -> isequal(child_name(child, 0), name), node.children)
    return index === nothing ? nothing : node.children[index]
end

subkey(path::String, name) = isempty(path) ? string(name) : string(path, '.', name)
quoted(path::String) = isempty(path) ? "the state" : "\"$path\""

"Whether a shell pattern matches the key. `*` crosses dots."
function is_skipped(patterns::Vector{String}, path::String)
    (isempty(path) || '\0' in path) && return false
    return any(patterns) do pattern
        0 == @ccall fnmatch(pattern::Cstring, path::Cstring, 0::Cint)::Cint
    end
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
