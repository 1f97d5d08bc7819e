# Carries out a plan whose tensors have been read. The result has the template's types, but is made
# of new objects: the template is never written, and no constructor of a struct is run.
#
# What is shared in the template or in the checkpoint is shared in the result.

@kwdef struct Builder
    matcher::Matcher
    roots::IdDict{Any,Any} = IdDict{Any,Any}() # new arrays, by the template's that they replace
    by_tie::Dict{Any,Any} = Dict{Any,Any}()
    made::IdDict{Any,Any} = IdDict{Any,Any}() # by the template's container, or by RootKey
end

const TIE_BROKEN = "tied to another key here, but the checkpoint has other values"

function unfit(builder::Builder, plan::Plan, reason::String)
    push!(builder.matcher.changed, plan.path => reason)
    return plan.like
end

function rebuild(matcher::Matcher, plan::Plan)
    builder = Builder(; matcher)
    users = IdDict{Any,Vector{Plan}}()
    for array in matcher.arrays
        has_root(array) && push!(get!(() -> Plan[], users, root_of(array.like)), array)
    end
    for array in matcher.arrays
        root = root_of(array.like)
        has_root(array) && !haskey(builder.roots, root) &&
            (builder.roots[root] = rebuild_root(builder, root, users[root]))
    end
    return value_of(builder, plan)
end

"Whether other arrays of the template could share this array's elements."
has_root(plan::Plan) = has_identity(root_of(plan.like)) && !isempty(plan.like)

"""
Makes the array that replaces `root`, an array of the template. Each plan's template is `root` or a
wrapper of it, such as a view or a transpose, and their stored values must agree.
"""
function rebuild_root(builder::Builder, root, plans::Vector{Plan})
    lead = plans[1]
    if all(plan -> plan.like === root, plans)
        host = lead.node.value
    else
        host = copy(to_array(root))
        for plan in plans
            # A wrapper that cannot be written, such as Symmetric, is as large as its root.
            attempt(() -> copyto!(over(plan.like, host), plan.node.value)) === nothing &&
                length(host) == length(plan.like) && copyto!(host, plan.node.value)
        end
    end
    for plan in plans
        shown = over(plan.like, host)
        shown === plan.node.value || isequal(shown, plan.node.value) ||
            unfit(builder, plan, length(plans) > 1 ? TIE_BROKEN : cannot_hold(plan.like))
    end
    made = get!(() -> from_array(root, host), builder.made, RootKey(host, typeof(root)))
    made === nothing && unfit(builder, lead, cannot_hold(root))
    return something(made, root)
end

"""
Identifies a result array. Tensors that are tied in the checkpoint are read into one `host`, so they
become one array for each type that the template asks for.
"""
struct RootKey
    host::Array
    type::Type
end

cannot_hold(like) = "a $(typeof(like)) cannot be made of the checkpoint's values"

function value_of(builder::Builder, plan::Plan)
    like, node = plan.like, plan.node
    plan.action == KNOWN && return like
    plan.action == TAKE && return decode(builder.matcher.reader, node)
    if plan.action == ARRAY
        has_root(plan) && return over(like, builder.roots[root_of(like)])
        made = from_array(like, node.value)
        return made === nothing ? unfit(builder, plan, cannot_hold(like)) : made
    end
    tie = (node.tie, typeof(like))
    node.tie != 0 && haskey(builder.by_tie, tie) && return builder.by_tie[tie]
    made = container(builder, plan, Any[value_of(builder, child) for child in plan.children])
    if has_identity(like)
        earlier = get!(builder.made, like, made)
        earlier === made || same_state(earlier, made) || unfit(builder, plan, TIE_BROKEN)
        made = earlier
    end
    node.tie == 0 || (builder.by_tie[tie] = made)
    return made
end

function same_state(one, other)
    one === other && return true
    typeof(one) == typeof(other) || return false
    (is_scalar(one) || is_tensor(one) || one isa AbstractSet) && return isequal(one, other)
    if one isa AbstractDict
        return keys(one) == keys(other) && all(key -> same_state(one[key], other[key]), keys(one))
    end
    items(value) = value isa AbstractArray ? value : last.(fields_of(value))
    ones, others = items(one), items(other)
    return length(ones) == length(others) && all(splat(same_state), zip(ones, others))
end

function container(builder::Builder, plan::Plan, items::Vector{Any})
    like = plan.like
    like isa Tuple && return Tuple(items)
    like isa NamedTuple && return NamedTuple{keys(like)}(Tuple(items))
    is_struct = like isa AbstractRange || !(like isa Union{AbstractArray,AbstractSet,AbstractDict})
    made = is_struct ? new_struct(builder, plan, items) : attempt(() -> collection(plan, items))
    return made === nothing ? unfit(builder, plan, cannot_hold(like)) : made
end

function collection(plan::Plan, items::Vector{Any})
    like = plan.like
    like isa AbstractSet && return union!(empty(like), items)
    if like isa AbstractDict
        made = empty(like)
        foreach((key, item) -> made[key] = item, plan.keys, items)
        return made
    end
    shape = like isa AbstractVector ? [length(items)] : collect(Int, size(like))
    host = from_row_major(Vector{eltype(like)}(items), shape)
    like isa Wrapper || return from_array(like, host)
    root = copy(to_array(root_of(like)))
    copyto!(over(like, root), host)
    return over(like, from_array(root_of(like), root))
end

function new_struct(builder::Builder, plan::Plan, items::Vector{Any})
    like, T = plan.like, typeof(plan.like)
    isempty(items) && return like
    fields = Int[index for index in 1:nfields(like) if isdefined(like, index)]
    for (position, index) in enumerate(fields)
        F = fieldtype(T, index)
        items[position] isa F && continue
        there = typeof(items[position])
        key = subkey(plan.path, fieldname(T, index))
        push!(builder.matcher.changed, key => "$there in the checkpoint, $F here")
        return like
    end
    if !ismutable(like)
        return @ccall jl_new_structv(T::Any, items::Ptr{Any}, length(items)::UInt32)::Any
    end
    made = @ccall jl_new_struct_uninit(T::Any)::Any
    for (index, item) in zip(fields, items)
        @ccall jl_set_nth_field(made::Any, (index - 1)::Csize_t, item::Any)::Cvoid
    end
    return made
end
