# Turns a caller's state into Nodes, without changing it. A value that cannot be saved throws
# Unsupported, which names its key. The Nodes may point at the caller's arrays.

"The types whose values mean something only in this process, and so cannot be saved."
const Resource = Union{
    Ptr,Core.LLVMPtr,Task,IO,Module,AbstractChannel,Base.AbstractLock,Timer,WeakRef,Regex,
}

@kwdef struct Encoder
    skip::Patterns = Patterns()
    met::IdDict{Any,Node} = IdDict{Any,Node}()
    ancestors::Vector{Any} = []
    ties::Base.RefValue{Int} = Ref(0)
end

function refuse(path::String, reason::String)
    pattern = repr(replace(path, r"[*?\[\\]" => s"\\\0"))
    way_out = isempty(path) ? "" : "; to leave it out, pass skip=$pattern"
    throw(Unsupported("cannot save $(quoted(path)): $reason$way_out"))
end

function encode(encoder::Encoder, value, path::String)::Node
    is_scalar(value) && return scalar_node(value)
    value isa Resource && refuse(path, "a $(typeof(value)) means nothing in another process")
    shared = has_identity(value)
    earlier = shared ? get(encoder.met, value, nothing) : nothing
    if is_tensor(value)
        node = tensor_node(value, earlier, path)
    elseif isprimitivetype(typeof(value))
        node = tensor_node(fill(value), nothing, path)
        node.type = "numpy.generic"
    else
        node = branch_node(encoder, value, path)
    end
    if earlier !== nothing
        earlier.tie == 0 && (earlier.tie = encoder.ties[] += 1)
        node.tie = earlier.tie
    elseif shared
        encoder.met[value] = node
    end
    return node
end

function elements_on_host(fetch, array, path::String)
    try
        return fetch(array)
    catch cause
        refuse(path, "Array(::$(typeof(array))) must give its elements: $(cause_text(cause))")
    end
end

function tensor_node(array, earlier, path::String)
    holds_pointer(eltype(array)) && refuse(path, "its elements hold pointers")
    value = earlier === nothing ? elements_on_host(to_host, array, path) : earlier.value
    elements = elements_of(eltype(array))
    node = Node(; kind=TENSOR, type="Core.Array", value, elements)
    elements.fields === nothing || (node.notes["fields"] = encode_aside(elements.fields, path))
    # A range of floats cannot be rebuilt exactly from its elements, so its fields are noted too.
    if array isa AbstractRange
        node.notes["range"] = keyed_node(Encoder(), OBJECT, "Base.range", fields_of(array), path)
    end
    return node
end

function branch_node(encoder::Encoder, value, path::String)
    ancestors = encoder.ancestors
    ismutable(value) && any(a -> a === value, ancestors) && refuse(path, "it contains itself")
    length(ancestors) < TREE_DEPTH_MAX || refuse(path, "it is nested over $TREE_DEPTH_MAX deep")
    push!(ancestors, value)
    node = if value isa AbstractArray
        boxed_node(encoder, elements_on_host(to_array, value, path), path)
    elseif value isa Union{Tuple,AbstractSet}
        sequence_node(encoder, value isa Tuple ? TUPLE : SET, value, path)
    elseif value isa AbstractDict
        keyed_node(encoder, DICT, "", value, path)
    elseif value isa NamedTuple
        keyed_node(encoder, DICT, NAMED_TUPLE, fields_of(value), path)
    else # a struct, or a function, whose fields are the variables that it captured
        keyed_node(encoder, OBJECT, type_name(typeof(value)), fields_of(value), path)
    end
    pop!(ancestors)
    return node
end

function boxed_node(encoder::Encoder, array::Array, path::String)
    all(i -> isassigned(array, i), 1:length(array)) || refuse(path, "it has undefined elements")
    items = sequence_node(encoder, LIST, row_major(array), path)
    array isa Vector && return items
    node = keyed_node(Encoder(), OBJECT, BOXED_ARRAY, ("shape" => size(array), "dtype" => "O"), "")
    items.key = scalar_node("items")
    push!(node.children, items)
    return node
end

function sequence_node(encoder::Encoder, kind::Kind, items, path::String)
    node = Node(; kind)
    for item in items
        key = subkey(path, length(node.children))
        # A skipped item is saved as `nothing`, so that later items keep their positions.
        push!(node.children, encode(encoder, is_skipped(encoder.skip, key) ? nothing : item, key))
    end
    return node
end

function keyed_node(encoder::Encoder, kind::Kind, type::String, pairs, path::String)
    node, names = Node(; kind, type), Set{Any}()
    for pair in pairs
        key = encode_aside(pair.first, path)
        holds_tensor(key) && refuse(path, "its keys hold arrays; use names or numbers as keys")
        child_path = subkey(path, plain_name(key))
        is_skipped(encoder.skip, child_path) && continue
        # Python would keep only one of :a and "a".
        in!(plain_name(key), names) && refuse(child_path, "two keys have this name; rename one")
        child = encode(encoder, pair.second, child_path)
        child.key = key
        push!(node.children, child)
    end
    return node
end

"The Node for a dict's key or for a note. Neither has a dotted key, so `skip` does not apply."
encode_aside(value, path::String) =
    is_scalar(value) ? scalar_node(value) : encode(Encoder(), value, path)

holds_tensor(node::Node) = node.kind == TENSOR || any(holds_tensor, node.children)
