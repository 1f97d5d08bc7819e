# Turns stored Nodes into values when there is no template: arrays become Arrays, and structs
# NamedTuples. No type or function that a checkpoint names is looked up or run.

function want_all(reader::Reader, node::Node)
    node.kind == TENSOR && want(reader, node, element_type(node.elements))
    foreach(child -> want_all(reader, child), node.children)
end

"The node's value. Its tensors must have been read, by `want_all` and then `read_wanted`."
function decode(reader::Reader, node::Node)
    node.kind < TENSOR && return scalar_value(node)
    node.kind == TENSOR && return tensor_value(node)
    node.kind >= CODE && return nothing
    node.tie != 0 && haskey(reader.tied, node.tie) && return reader.tied[node.tie]
    value = branch_value(reader, node)
    node.tie == 0 || (reader.tied[node.tie] = value)
    return value
end

"A tensor's array; or the scalar or long text that NumPy, Orbax or a file stored as a tensor."
function tensor_value(node::Node)
    array = node.value
    node.type == "builtins.str" && array isa Vector{UInt8} && return String(copy(array))
    scalar = node.type == "numpy.generic" || startswith(node.type, "builtins.")
    return scalar && isempty(node.shape) ? array[] : array
end

function branch_value(reader::Reader, node::Node)
    boxed = boxed_parts(node)
    boxed === nothing || return from_row_major(decode(reader, boxed.items), boxed.shape)
    items = Any[decode(reader, child) for child in node.children]
    node.kind == TUPLE && return Tuple(items)
    node.kind == LIST && return narrowed(items)
    node.kind == SET && return Set(narrowed(items))
    keys = Any[decode(reader, child.key) for child in node.children]
    if node.kind == OBJECT || node.type == NAMED_TUPLE
        names = String[string(key) for key in keys]
        allunique(names) && !any(contains('\0'), names) && return record(node.type, names, items)
    end
    return Dict{eltype(narrowed(keys)),Any}(zip(keys, items))
end

function record(type::String, names::Vector{String}, items::Vector{Any})
    if type == "Base.Complex" && names == ["re", "im"] && all(item -> item isa Real, items)
        return Complex(items[1], items[2])
    elseif type == "Base.Rational" && names == ["num", "den"]
        ratio = attempt(() -> Rational(items[1], items[2]))
        ratio === nothing || return ratio
    end
    return NamedTuple{Tuple(Symbol.(names))}(Tuple(items))
end

"The items in a Vector of the narrowest element type that holds them without conversion."
function narrowed(items::Vector{Any})
    isempty(items) && return items
    T = Union{}
    for item in items
        T = Base.promote_typejoin(T, typeof(item))
    end
    return Vector{T}(items)
end

"The shape and the list of items of a sound BOXED_ARRAY, or `nothing`."
function boxed_parts(node::Node)
    node.kind == OBJECT && node.type == BOXED_ARRAY || return nothing
    dims, items = child_named(node, "shape"), child_named(node, "items")
    (dims === nothing || items === nothing || items.kind != LIST) && return nothing
    all(dim -> dim.kind == INT && dim.value >= 0, dims.children) || return nothing
    shape = Int[dim.value for dim in dims.children]
    return prod(shape) == length(items.children) ? (; shape, items) : nothing
end
