# Finds a checkpoint in the store or on the mirror, and opens it.

"A checkpoint as one of the two places has it."
struct Copy
    info::Checkpoint
    remote::Bool
end

function with_checkpoint(@nospecialize(use), run::Run, which::String, remote::Bool, deadline)
    pins = Pins()
    options = COpenOptions(;
        timeout_ms=timeout_field(deadline), remote=pin(pins, run.mirror), remote_only=remote
    )
    GC.@preserve pins with_handle(connected(run)) do client
        with_opened(use, client, run.name, which, options)
    end
end

"Of a run with a mirror: newest first, and of one checkpoint's copies the better first."
function all_copies(run::Run, deadline::Deadline)
    here = with_own_client(run.store, run.socket, timeout_field(deadline)) do client
        store_list(client, run.name)
    end
    afar = mirror_list(connected(run).mirror, timeout_field(deadline))
    isempty(afar) && meet_missing_folder(connected(run).mirror)
    copies = Copy[Copy.(here, false); Copy.(afar, true)]
    mirrored = Set(each.uuid for each in afar)
    function worth(copy::Copy)
        (; uuid, complete, damaged, thinned) = copy.info
        return (uuid in mirrored, complete, !damaged, !thinned, !copy.remote)
    end
    sort!(copies; by=worth)
    order, abandoned = trace(Checkpoint[copy.info for copy in copies])
    traced(i) = Copy(with_abandoned(copies[i].info, abandoned[i]), copies[i].remote)
    return Copy[traced(i) for i in reverse(order)]
end

"The checkpoints that `which` could mean, the likeliest first."
function matches(run::Run, copies::Vector{Copy}, which::String, deadline::Deadline)
    listed = Checkpoint[copy.info for copy in copies]
    line = filter(each -> each.complete && !each.abandoned, listed)
    which == "latest" && return line
    which == "healthy" && return filter(each -> each.healthy, line)
    which == "best" && return bests(run, copies, deadline)
    step = all(isdigit, which) ? tryparse(Int, which) : nothing
    named = filter(c -> c.step == step || which == "id:$(c.id)" || which in c.tags, listed)
    return sort!(named; by=each -> (!each.complete, each.abandoned))
end

"The metric of a keep-best rule, or as the daemon chooses without one, and whether more is better."
function best_metric(rule::Union{String,Nothing}, metrics)
    if rule === nothing
        losses = sort!(filter(contains(r"loss"i), collect(keys(metrics))))
        return first([filter(contains(r"val"i), losses); losses; ""]), false
    end
    uncounted = replace(rule, r":\d+$" => "")
    return replace(uncounted, r":(min|max)$" => ""), endswith(uncounted, ":max")
end

"The best of each place, the better first."
function bests(run::Run, copies::Vector{Copy}, deadline::Deadline)
    found = Copy[]
    for remote in (false, true)
        try
            push!(found, Copy(with_checkpoint(info_of, run, "best", remote, deadline), remote))
        catch failure
            failure isa NotFound || rethrow()
        end
    end
    rule = get(Dict(reverse(run.policy)), "keep-best", nothing)
    function score(own::Copy)
        # A place chooses by the run's stored rule, so what the other has passed over is beaten.
        beaten = rule === nothing && any(copies) do copy
            copy.remote != own.remote && copy.info.healthy && same_checkpoint(copy.info, own.info)
        end
        name, highest = best_metric(rule, own.info.metrics)
        value = get(own.info.metrics, name, NaN) * (highest ? -1 : 1)
        return (beaten, isnan(value) ? Inf : value, -own.info.id)
    end
    return Checkpoint[copy.info for copy in sort!(found; by=score)]
end

"The copies to try, in order. Only \"healthy\" goes on to other checkpoints."
function choose(run::Run, which::String, deadline::Deadline)
    copies = all_copies(run, deadline)
    found = matches(run, copies, which, deadline)
    meant = which == "healthy" ? found : first(found, 1)
    chosen = filter(copy -> any(each -> same_checkpoint(each, copy.info), meant), copies)
    isempty(chosen) || return chosen
    steps = first(unique(copy.info.step for copy in copies), 8)
    throw(NotFound(
        "run \"$(run.name)\" has no checkpoint \"$which\" here or on its mirror; " *
        "its newest steps are $(isempty(steps) ? "none" : join(steps, ", "))",
    ))
end

same_checkpoint(a::Checkpoint, b::Checkpoint) = a.id == b.id && a.uuid == b.uuid

"The store remembers the damage that a read has met, so \"healthy\" then means another."
function with_found_here(@nospecialize(use), run::Run, which::String, deadline::Deadline)
    damage = nothing
    while true
        try
            return with_checkpoint(use, run, which, false, deadline)
        catch failure
            failure isa NotFound && damage !== nothing &&
                throw(Damaged("$damage. There is no sound checkpoint before it."))
            failure isa Damaged && which == "healthy" && failure.message != damage || rethrow()
            damage = failure.message
            @warn "$damage. Trying the one before it now."
        end
    end
end

"Gives what `use` makes of the open checkpoint. It is called again for another copy, after damage."
function with_found(@nospecialize(use), run::Run, which::String, deadline::Deadline)
    run.mirror === nothing && return with_found_here(use, run, which, deadline)
    copies = choose(run, which, deadline)
    while true
        (; info, remote) = popfirst!(copies)
        try
            return with_checkpoint(use, run, "id:$(info.id)", remote, deadline)
        catch failure
            if failure isa NotFound # a trainer's retention took it before it was open
                copies = choose(run, which, deadline)
                same_checkpoint(copies[1].info, info) && copies[1].remote == remote && rethrow()
            elseif failure isa Damaged && !isempty(copies)
                place = copies[1].remote ? run.mirror : "the store"
                @warn "$(failure.message). Trying step $(copies[1].info.step) from $place now."
            else
                rethrow()
            end
        end
    end
end

"""
The run's `Checkpoint`s, oldest first, once the saves under way have ended. Those of the mirror are
among them, so only a fresh run has none, and one that `restart=true` has yet to begin again.
"""
function checkpoints(run::Run)
    listed = if run.mirror === nothing
        with_handle(client -> store_list(client, run.name), connected(run))
    else
        copies = Checkpoint[copy.info for copy in all_copies(run, Deadline(nothing))]
        reverse!(unique(each -> (each.id, each.uuid), copies))
    end
    if run.restart && !run.has_saved
        run.restart = isempty(listed) || !saved_by_this_job(last(listed))
        run.restart && return Checkpoint[]
    end
    isempty(listed) && note(run.lineage, FOUND_NOTHING)
    return listed
end
