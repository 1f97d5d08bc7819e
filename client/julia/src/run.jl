# A run: the checkpoints of one training job.

"""
    Run(name; keep_last, keep_every, keep_best, keep_within, keep_daily, max_size, thin,
        skip, store, socket, staging_bytes, mirror, restart, adopt)
    Run(f, name; ...)

Saves to and restores from the run `name`. Creating one does not reach the daemon. The second form
calls `f(run)`, then closes it.

The `keep_*`, `max_size` and `thin` options are those of `ckpt policy`, and replace the run's policy
at the first save. `skip` has patterns of keys that are neither saved nor restored. `store` and
`socket` override `CKPT_STORE` and `CKPT_SOCKET`. `staging_bytes` caps the shared memory through
which a state passes. `mirror` is "s3://BUCKET/PREFIX" or a folder, and overrides `CKPT_MIRROR`; ""
means none. `restart` abandons what the run has and begins again, and `adopt` takes over a run that
another project began. `run.restored` is the `Checkpoint` that the last `load` read.
"""
mutable struct Run
    const name::String
    const policy::Rules
    const skip::Vector{String}
    const store::Union{String,Nothing}
    const socket::Union{String,Nothing}
    const staging_bytes::Int
    const mirror::Union{String,Nothing}
    restart::Bool
    const adopt::Bool
    const lineage::Lineage
    has_saved::Bool
    client::Union{Client,Nothing}
    restored::Union{Checkpoint,Nothing}
end

function Run(
    name::Union{AbstractString,Symbol};
    keep_last=nothing, keep_every=nothing, keep_best=nothing, keep_within=nothing,
    keep_daily=nothing, max_size=nothing, thin=nothing,
    skip=nothing, store=nothing, socket=nothing, staging_bytes=nothing, mirror=nothing,
    restart::Bool=false, adopt::Bool=false,
)
    @nospecialize
    open_library()
    staging_bytes === nothing || staging_bytes isa Integer && staging_bytes > 0 ||
        throw(Invalid("staging_bytes must be a positive integer, not $(repr(staging_bytes))"))
    policy = (; keep_last, keep_every, keep_best, keep_within, keep_daily, max_size, thin)
    path(given) = given === nothing ? nothing : abspath(c_text(given, "a path"))
    return Run(
        c_text(name, "a run's name"), policy_rules(policy), texts(skip, "a pattern"),
        path(store), path(socket), something(staging_bytes, 0), mirror_address(mirror),
        restart, adopt, Lineage(c_text(name, "a run's name")), false, nothing, nothing,
    )
end

function Run(use, name::Union{AbstractString,Symbol}; options...)
    run = Run(name; options...)
    try
        return use(run)
    finally
        close(run)
    end
end

Base.show(io::IO, run::Run) = print(io, "Run(", repr(run.name), ")")

function new_client(run::Run)
    (; store, socket, staging_bytes, lineage) = run
    keeps_best = any(rule -> first(rule) == "keep-best", run.policy)
    keep_every = parse(Int, get(Dict(run.policy), "keep-every", "0"))
    mirror = run.mirror === nothing ? nothing : Mirror(;
        address=run.mirror, run=run.name, lineage, store, socket, keeps_best, keep_every
    )
    return Client(store, socket; staging_bytes, mirror)
end

function connected(run::Run)::Client
    run.client === nothing && forget_finished()
    @lock CLIENTS_LOCK begin
        run.client === nothing && (run.client = new_client(run))
        run.client
    end
end

"A checkpoint that the daemon will finish even if this process dies. It has an `id` and a `step`."
mutable struct Save
    const handle::Base.RefValue{Handle}
    const client::Client
    const step::Int
    id::Int
end

free(save::Save) = @ccall libckpt.ckpt_save_free(save.handle[]::Handle)::Cvoid

Base.show(io::IO, save::Save) = print(io, "Save(id=", save.id, ", step=", save.step, ")")

"""
    save(run, step, state; metrics, meta, tags, skip, timeout) -> Save

Copies `state` to the daemon, and returns when it may be modified again. If an earlier save failed
and nobody has heard, this throws that and saves nothing.
"""
function save(
    run::Run, step, state;
    metrics=nothing, meta=nothing, tags=nothing, skip=nothing, timeout=nothing,
)
    @nospecialize
    client, pins = connected(run), Pins()
    mirror = client.mirror
    mirror === nothing || warn_of_trouble(mirror)
    after_id = mirror === nothing ? 0 : id_floor(mirror)
    # Sent once, so that `ckpt policy` can change it under a running job.
    policy = client.policy_sent ? Rules() : run.policy
    options = save_options(
        pins, named_values(metrics, "metrics"), named_values(meta, "meta"),
        texts(tags, "a tag"), policy; timeout_ms=timeout_field(Deadline(timeout)), after_id,
        run.restart, run.adopt, lineage=run.lineage.handle,
    )
    pending = finalizer(free, Save(Ref(C_NULL), client, step_number(step), 0))
    root = encode(Encoder(; skip=[run.skip; texts(skip, "a pattern")]), state, "")
    GC.@preserve pins run with_state(built -> start_save(pending, run.name, built, options), root)
    run.has_saved = true
    warn_of_policy(run, client)
    return pending
end

"Says once that the daemon could not apply the run's policy. With `ending`, a rule that lacks its
metric or its pattern is an error, since no later save can bring that."
function warn_of_policy(run::Run, client::Client; ending::Bool=false)
    try
        with_handle(client) do handle
            checked(() -> @ccall libckpt.ckpt_client_check_policy(handle::Handle)::Cint)
        end
    catch failure
        failure isa Error || rethrow()
        ending && failure isa Invalid && !isempty(run.policy) && return Error[failure]
        @warn failure.message maxlog = 1 _id = Symbol(run.name, typeof(failure))
    end
    return Error[]
end

function start_save(pending::Save, name::String, state::Handle, options::CSaveOptions)
    client = pending.client
    throw_unheard(client)
    client.policy_sent = false
    try
        with_handle(client) do handle
            checked() do
                @ccall gc_safe = true libckpt.ckpt_save_start(
                    handle::Handle, name::Cstring, pending.step::Int64, state::Handle,
                    options::Ref{CSaveOptions}, pending.handle::Ref{Handle},
                )::Cint
            end
        end
    finally
        note_started(client)
    end
    client.policy_sent = true
    pending.id = GC.@preserve pending @ccall libckpt.ckpt_save_id(pending.handle[]::Handle)::Int64
    if client.mirror !== nothing
        every = client.mirror.keep_every
        kept = options.tags.count > 0 || every > 0 && pending.step % every == 0
        enqueue(client.mirror, [Ticket(pending.id, pending.step, kept)])
        note_started(client) # again, in case another task's wait ended in between
    end
    return
end

"""
    wait(run; timeout)
    wait(save; timeout)

Returns once every save of the run, or that one, is durable, and the newest is on the mirror; or
throws why not. After a `Timeout` the save goes on, and after a failed copy the next `wait` tries
again.
"""
function Base.wait(run::Run; timeout=nothing)
    client = run.client
    client === nothing && return
    client.mirror === nothing || try_again(client.mirror)
    wait_for_all(client, Deadline(timeout))
    warn_of_policy(run, client)
    return
end

function Base.wait(save::Save; timeout=nothing)
    deadline, mirror = Deadline(timeout), save.client.mirror
    GC.@preserve save wait_in_slices(save.client, deadline) do ms
        @ccall gc_safe = true libckpt.ckpt_save_wait(save.handle[]::Handle, ms::Int64)::Cint
    end
    mirror === nothing && return
    try_again(mirror)
    wait_for_pushes(mirror, deadline)
end

"Waits, then lets go of the run and its staging memory. It can be used again."
function Base.close(run::Run)
    client = @lock CLIENTS_LOCK swapfield!(run, :client, nothing)
    client === nothing && return
    failures = [drain(client); warn_of_policy(run, client; ending=true)]
    @lock CLIENTS_LOCK release(client)
    isempty(failures) || throw(typeof(failures[1])(join((f.message for f in failures), "; ")))
    return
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
    template = Ref{Any}(like) # or the closure would be compiled for each type of state
    return with_found(run, which_text(which), Deadline(timeout)) do checkpoint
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
        elseif template[] !== nothing && !run.has_saved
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
