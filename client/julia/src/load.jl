# Lists and loads a run's checkpoints. libckpt sees the store and the mirror as one, and chooses the
# copy to read.

"""
The run's `Checkpoint`s, oldest first, once the saves under way have ended. Those of the mirror are
among them, so only a fresh run has none, and one that `restart=true` has yet to begin again.
"""
function checkpoints(run::Run)
    client = connected(run)
    listed = with_handle(handle -> list_run(handle, run.name), client)
    if isempty(listed) && has_mirror(run) && !run.has_saved
        # An empty list makes a program start at step 0, so libckpt is asked as for a resume. It
        # then refuses a requeued job whose mirror's folder is missing, as when no share is mounted.
        try
            push!(listed, with_checkpoint(info_of, run, "latest", true, Deadline(nothing)))
        catch failure
            failure isa NotFound || rethrow()
        end
    end
    warn_of_mirror(client)
    if run.restart && !run.has_saved
        run.restart = isempty(listed) || !saved_by_this_job(last(listed))
        run.restart && return Checkpoint[]
    end
    isempty(listed) && note(run.lineage, FOUND_NOTHING)
    return listed
end

"""
    load(run, which="latest"; like, skip, timeout)

The state of a checkpoint: a step, "latest", "healthy", "best", "id:N" or a tag. It warns of
one that has diverged.

With `like`, the result is a new state of the template's types, or a `Mismatch`; the template is
never changed. Without, arrays come as `Array`s and structs as `NamedTuple`s.
"""
function load(run::Run, which="latest"; like=nothing, skip=nothing, timeout=nothing)
    @nospecialize
    patterns = [run.skip; texts(skip, "a pattern")]
    template = Ref{Any}(like) # hides the type, or the closure would be compiled for each state
    resuming = like !== nothing && !run.has_saved
    return with_sound_copy(run, which_text(which), resuming, Deadline(timeout)) do checkpoint
        info = info_of(checkpoint)
        reader = Reader(checkpoint)
        matcher, title = Matcher(; reader, skip=patterns), "$(run.name)@$(info.step)"
        plan = plan_for(matcher, template[], stored_root(reader), "")
        throw_differences(matcher, title)
        read_wanted(reader)
        state = rebuild(matcher, plan)
        throw_differences(matcher, title)
        if !info.healthy
            @warn unhealthy_text(title, info)
        elseif resuming
            @info "ckptd: resumed $title (id $(info.id))."
        end
        note(run.lineage, LOADED, info)
        run.restored = info
        return state
    end
end

function unhealthy_text(title::String, info::Checkpoint)
    fault = info.damaged ? "is damaged; `ckpt verify`" : "holds NaN or infinity; `ckpt doctor`"
    way_out = "To go back to the newest sound checkpoint, call load(run, \"healthy\")."
    return "$title $fault names the tensors. $way_out"
end

"""
Gives what `use` makes of the open checkpoint. With `resuming`, libckpt passes over thinned
checkpoints, and has the mirror catch up on what an earlier job left uncopied.
"""
function with_checkpoint(
    @nospecialize(use), run::Run, which::String, resuming::Bool, deadline::Deadline
)
    client, pins = connected(run), Pins()
    first_best_rule = get(Dict(reverse(run.policy)), "keep-best", nothing)
    options = COpenOptions(;
        unthinned=resuming, timeout_ms=timeout_field(deadline), keep_best=pin(pins, first_best_rule)
    )
    try
        return GC.@preserve pins with_handle(client) do handle
            with_opened(use, handle, run.name, which, options)
        end
    finally
        resuming && note_started(client)
        warn_of_mirror(client)
    end
end

"""
As `with_checkpoint`, but calls `use` again after damage. libckpt remembers the damage that a read
has met, so it then opens the mirror's copy, or for "healthy" an earlier checkpoint.
"""
function with_sound_copy(
    @nospecialize(use), run::Run, which::String, resuming::Bool, deadline::Deadline
)
    goes_back, damage = which == "healthy", nothing
    name = Ref(which)
    while true
        try
            return with_checkpoint(run, name[], resuming, deadline) do opened
                # A name such as "best" would mean another checkpoint once this one is damaged.
                goes_back || (name[] = "id:$(info_of(opened).id)")
                use(opened)
            end
        catch failure
            failure isa NotFound && goes_back && damage !== nothing &&
                throw(Damaged("$damage. There is no sound checkpoint before it."))
            failure isa Damaged || rethrow()
            has_more = goes_back ? failure.message != damage : has_mirror(run) && damage === nothing
            has_more || rethrow()
            damage = failure.message
            @warn "$damage. Trying another copy$(goes_back ? ", or the one before" : "")."
        end
    end
end
