# Reads an open checkpoint: its tree as Nodes, and its tensors. Callers ask for each tensor with
# `want`, and `read_wanted` then reads them all in one parallel pass. A Reader and the handles in
# its Nodes are valid only while the checkpoint is open.

struct Reader
    checkpoint::Handle
    wanted::Vector{Pair{Node,Array}}
    tied::Dict{Any,Any} # by tie, and for arrays by element type too
end

Reader(checkpoint::Handle) = Reader(checkpoint, Pair{Node,Array}[], Dict{Any,Any}())

"The checkpoint's whole tree, without the elements of its tensors."
function stored_root(reader::Reader)
    root = Ref(C_NULL)
    checked() do
        @ccall gc_safe = true libckpt.ckpt_find(
            reader.checkpoint::Handle, C_NULL::Ptr{UInt8}, root::Ref{Handle}
        )::Cint
    end
    return first(stored_node(reader, root[]))
end

"The node, and the handle of its next sibling."
function stored_node(reader::Reader, handle::Handle)::Tuple{Node,Handle}
    info = CNodeInfo()
    @ccall libckpt.ckpt_describe(
        reader.checkpoint::Handle, handle::Handle, info::Ref{CNodeInfo}
    )::Cvoid
    type = info.type == C_NULL ? "" : unsafe_string(info.type)
    node = Node(; info.kind, type, value=stored_value(info), handle)
    info.key == C_NULL || (node.key = first(stored_node(reader, info.key)))
    if info.notes != C_NULL
        for note in first(stored_node(reader, info.notes)).children
            node.notes[string(child_name(note, 0))] = note
        end
    end
    next = info.kind < CODE ? info.first : C_NULL # a pickled callable's children are not state
    while next != C_NULL
        child, next = stored_node(reader, next)
        push!(node.children, child)
    end
    if info.kind == TENSOR
        fields = haskey(node.notes, "fields") ? decode(reader, node.notes["fields"]) : nothing
        node.elements = Elements(unsafe_string(info.dtype), info.element_size, fields)
        node.shape = items_of(CSpan{Int64}(info.shape, info.dims))
        node.tie = info.tie
    elseif haskey(node.notes, "tie") && node.notes["tie"].kind == INT
        node.tie = node.notes["tie"].value
    end
    return node, info.next
end

function stored_value(info::CNodeInfo)
    kind = info.kind
    kind == BOOL && return info.integer != 0
    kind == INT && return info.integer
    kind == FLOAT && return info.real
    kind == COMPLEX && return complex(info.real, info.imaginary)
    kind in (STRING, BYTES, BIGINT) || return nothing
    text = info.text_size == 0 ? "" : unsafe_string(info.text, info.text_size)
    return kind == BIGINT ? parse(BigInt, text) : text
end

"Makes `node.value` an Array of `T`, which `read_wanted` fills."
function want(reader::Reader, node::Node, T)
    function allocate()
        array = Array{T}(undef, Tuple(node.shape))
        push!(reader.wanted, Pair{Node,Array}(node, array))
        return array
    end
    tie = (node.tie, T)
    node.value = node.tie == 0 ? allocate() : get!(allocate, reader.tied, tie)
    return
end

function read_wanted(reader::Reader)
    isempty(reader.wanted) && return
    pins = Pins()
    nodes = Handle[node.handle for (node, _) in reader.wanted]
    arrays = CTensor[c_tensor(pins, node.elements, array) for (node, array) in reader.wanted]
    GC.@preserve pins checked() do
        @ccall gc_safe = true libckpt.ckpt_read_many(
            reader.checkpoint::Handle,
            nodes::Ptr{Handle},
            arrays::Ptr{CTensor},
            length(nodes)::Csize_t,
        )::Cint
    end
    empty!(reader.wanted)
    return
end

function read_now(reader::Reader, node::Node, T)
    alone = Reader(reader.checkpoint)
    want(alone, node, T)
    read_wanted(alone)
    return node.value
end
