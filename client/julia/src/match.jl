# Compares a checkpoint's tree with the caller's template. Matching changes nothing of the caller's.
# It tells the Reader which tensors to read, records every difference, and gives a Plan that
# rebuild.jl carries out once the tensors are read.

@enum Action begin
    KNOWN  # the value is known already
    TAKE   # the stored value, decoded without a template
    ARRAY  # a tensor, as the template's kind of array
    BRANCH # a container like the template, of the children's values
end

@kwdef struct Plan
    action::Action
    like::Any # for KNOWN, the value
    node::Union{Node,Nothing} = nothing
    path::String = ""
    keys::Vector{Any} = []
    children::Vector{Plan} = Plan[]
end

@kwdef struct Matcher
    reader::Reader
    skip::Patterns
    missing::Vector{String} = String[]
    unused::Vector{String} = String[]
    changed::Vector{Pair{String,String}} = Pair{String,String}[]
    arrays::Vector{Plan} = Plan[]
end

const KIND_NAMES = Dict(
    LIST => "a list", TUPLE => "a tuple", SET => "a set", DICT => "a dict", OBJECT => "a struct"
)

known(value) = Plan(; action=KNOWN, like=value)

function throw_differences(matcher::Matcher, checkpoint::String)
    lines = String[
        ["$(quoted(path)): not in the checkpoint" for path in matcher.missing]
        ["$(quoted(path)): only in the checkpoint" for path in matcher.unused]
        ["$(quoted(path)): $reason" for (path, reason) in matcher.changed]
    ]
    isempty(lines) && return
    message = "$checkpoint does not fit like=, which is untouched:\n  $(join(lines, "\n  "))\n" *
        "To keep your own values for some keys, pass them as skip=."
    throw(Mismatch(message, matcher.missing, matcher.unused, first.(matcher.changed)))
end

function differs(matcher::Matcher, like, node::Node, path::String)
    there = if node.kind == TENSOR
        spell(node.elements, node.shape)
    elseif node.kind < TENSOR
        first(repr(scalar_value(node)), 60)
    else
        "$(KIND_NAMES[node.kind]) of $(length(node.children))"
    end
    here = if is_tensor(like)
        spell(elements_of(eltype(like)), size(like))
    else
        like isa AbstractArray ? summary(like) : string(Base.typename(typeof(like)).wrapper)
    end
    push!(matcher.changed, path => "$there in the checkpoint, $here here")
    return known(like)
end

function plan_for(matcher::Matcher, like, node::Node, path::String)::Plan
    if node.kind >= CODE || like isa Type || is_skipped(matcher.skip, path)
        return known(like)
    elseif like isa Union{Nothing,Missing}
        want_all(matcher.reader, node)
        return Plan(; action=TAKE, like, node, path)
    elseif like isa Resource
        return node.kind == NONE ? known(like) : differs(matcher, like, node, path)
    elseif is_scalar(like) || isprimitivetype(typeof(like)) || like isa Number && node.kind < LIST
        return scalar_plan(matcher, like, node, path)
    elseif like isa AbstractArray
        return array_plan(matcher, like, node, path)
    elseif like isa AbstractSet
        is_sequence(node) || return differs(matcher, like, node, path)
        return items_plan(matcher, like, any_number_of(like, node), node, node, path)
    elseif like isa Tuple
        node.kind in (LIST, TUPLE) || return differs(matcher, like, node, path)
        return items_plan(matcher, like, collect(Any, like), node, node, path)
    end
    return keyed_plan(matcher, like, node, path)
end

"A scalar takes the template's type, if that keeps its value."
function scalar_plan(matcher::Matcher, like, node::Node, path::String)
    T = typeof(like)
    node.kind == NONE && return known(scalar_value(node))
    stored = if node.kind < TENSOR
        scalar_value(node)
    elseif node.kind == TENSOR && isempty(node.shape)
        own = isbitstype(T) && elements_of(T) == node.elements
        read_now(matcher.reader, node, own ? T : element_type(node.elements))[]
    end
    value = exactly(T, stored)
    return value === nothing ? differs(matcher, like, node, path) : known(value)
end

function array_plan(matcher::Matcher, like, node::Node, path::String)
    if like isa AbstractRange && haskey(node.notes, "range")
        return keyed_plan(matcher, like, node.notes["range"], path)
    end
    like isa Vector{UInt8} && node.kind == BYTES && return known(scalar_value(node))
    node.kind == TENSOR || return boxed_plan(matcher, like, node, path)
    grows = like isa Vector && isempty(like) && length(node.shape) == 1
    fits = grows || Tuple(node.shape) == size(like)
    fits && is_tensor(like) && !holds_pointer(eltype(like)) &&
        elements_of(eltype(like)) == node.elements || return differs(matcher, like, node, path)
    want(matcher.reader, node, eltype(like))
    return last(push!(matcher.arrays, Plan(; action=ARRAY, like, node, path)))
end

function boxed_plan(matcher::Matcher, like, node::Node, path::String)
    boxed = boxed_parts(node)
    fits = if boxed === nothing
        like isa AbstractVector && node.kind in (LIST, TUPLE)
    else
        Tuple(boxed.shape) == size(like)
    end
    fits || return differs(matcher, like, node, path)
    list, host = boxed === nothing ? node : boxed.items, to_array(like)
    items = Any[isassigned(host, i) ? host[i] : nothing for i in 1:length(host)]
    items = row_major(reshape(items, size(host)))
    if length(items) != length(list.children) && like isa Vector
        # A vector without arrays, such as a log, may have any length. A list of layers may not.
        is_log = isempty(like) || !is_tensor(like) && !holds_array(items, 0)
        is_log && (items = any_number_of(like, list))
    end
    return items_plan(matcher, like, items, list, node, path)
end

function holds_array(value, depth::Int)
    is_tensor(value) && return true
    (is_scalar(value) || value isa Resource || depth > TREE_DEPTH_MAX) && return false
    collection = value isa Union{AbstractArray,AbstractSet,AbstractDict}
    return any(item -> holds_array(item, depth + 1), collection ? value : last.(fields_of(value)))
end

"""
A template for each stored item: a copy of the first item of `like` if its element type is concrete,
or else `nothing`, which accepts any value.
"""
function any_number_of(like, list::Node)
    item = isconcretetype(eltype(like)) && !isempty(like) ? first(like) : nothing
    return Any[deepcopy(item) for _ in list.children] # one object for all would tie them
end

function items_plan(matcher::Matcher, like, items::Vector{Any}, list::Node, node, path::String)
    plan = Plan(; action=BRANCH, like, node, path)
    for index in 1:max(length(items), length(list.children))
        key = subkey(path, index - 1)
        if index > length(items)
            note_absent(matcher, matcher.unused, key)
        else
            add_child(matcher, plan, index, items[index], get(list.children, index, nothing), key)
        end
    end
    return plan
end

function keyed_plan(matcher::Matcher, like, node::Node, path::String)
    plan = Plan(; action=BRANCH, like, node, path)
    pairs = like isa AbstractDict ? Pair{Any,Any}[pair for pair in like] : fields_of(like)
    if !is_keyed(node)
        isempty(pairs) && node.kind != TENSOR && node.value === nothing &&
            isempty(node.children) && return known(like) # Flux stores a function as `()`
        by_position = node.kind == TUPLE && !isempty(node.type) && !(like isa AbstractDict)
        by_position || return differs(matcher, like, node, path)
        return items_plan(matcher, like, Any[pair.second for pair in pairs], node, node, path)
    end
    if like isa AbstractDict && isempty(like)
        for child in node.children
            is_skipped(matcher.skip, subkey(path, plain_name(child.key))) && continue
            push!(pairs, stored_key(matcher, like, child.key) => nothing)
        end
    end
    left = Dict{Any,Node}(plain_name(child.key) => child for child in node.children)
    for pair in pairs
        name = plain_name(encode_aside(pair.first, path))
        child = pop!(left, name, nothing)
        add_child(matcher, plan, pair.first, pair.second, child, subkey(path, name))
    end
    for child in node.children
        name = plain_name(child.key)
        haskey(left, name) && note_absent(matcher, matcher.unused, subkey(path, name))
    end
    return plan
end

function stored_key(matcher::Matcher, like::AbstractDict, key::Node)
    value = decode(matcher.reader, key)
    return something(exactly(keytype(like), value), Some(value))
end

function add_child(matcher::Matcher, plan::Plan, key, like, node, path::String)
    node === nothing && note_absent(matcher, matcher.missing, path)
    push!(plan.keys, key)
    push!(plan.children, node === nothing ? known(like) : plan_for(matcher, like, node, path))
    return
end

note_absent(matcher::Matcher, list::Vector{String}, path::String) =
    is_skipped(matcher.skip, path) || push!(list, path)
