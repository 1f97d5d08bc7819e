# A run is the checkpoints of one training job. This file has the calls that change a run, and
# load.jl those that read it. libckpt does all that concerns the mirror.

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

has_mirror(run::Run) = !isempty(something(run.mirror, ""))

function new_client(run::Run)
    # Given no mirror, libckpt reads CKPT_MIRROR, which may have been set since the Run was made.
    mirror = isempty(get(ENV, "CKPT_MIRROR", "")) ? run.mirror : something(run.mirror, "")
    return Client(run.store, run.socket, mirror; run.staging_bytes)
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
    # The policy is sent only once, so that `ckpt policy` can change it under a running job.
    policy = client.policy_sent ? Rules() : run.policy
    options = save_options(
        pins, named_values(metrics, "metrics"), named_values(meta, "meta"),
        texts(tags, "a tag"), policy; timeout_ms=timeout_field(Deadline(timeout)),
        run.restart, run.adopt, lineage=run.lineage.handle,
    )
    pending = finalizer(free, Save(Ref(C_NULL), client, step_number(step), 0))
    root = encode(Encoder(; skip=[run.skip; texts(skip, "a pattern")]), state, "")
    GC.@preserve pins run with_state(built -> start_save(pending, run.name, built, options), root)
    run.has_saved = true
    warn_of_policy(run, client)
    warn_of_mirror(client)
    return pending
end

"""
Warns once if the daemon could not apply the run's policy. With `ending`, a rule whose metric or
pattern the run lacks is returned as an error instead, since no later save can supply it.
"""
function warn_of_policy(run::Run, client::Client; ending::Bool=false)
    failure = failure_of(client) do handle
        @ccall libckpt.ckpt_client_check_policy(handle::Handle)::Cint
    end
    ending && failure isa Invalid && !isempty(run.policy) && return Error[failure]
    failure === nothing || @warn failure.message maxlog = 1 _id = Symbol(run.name, typeof(failure))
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
    return
end

"""
    wait(run; timeout)
    wait(save; timeout)

Returns once every save of the run, or that one, is durable, and the mirror has all that the run's
policy or a tag keeps; or throws why not. After a `Timeout` the work goes on, and after a failed
copy the next `wait` tries again.
"""
function Base.wait(run::Run; timeout=nothing)
    client = run.client
    client === nothing && return
    started, deadline = client.started, Deadline(timeout)
    wait_for_saves(client, deadline)
    wait_for_mirror(client, deadline)
    note_drained(client, started)
    warn_of_policy(run, client)
    return
end

function Base.wait(save::Save; timeout=nothing)
    deadline = Deadline(timeout)
    GC.@preserve save wait_until_durable(save.client, deadline) do ms
        @ccall gc_safe = true libckpt.ckpt_save_wait(save.handle[]::Handle, ms::Int64)::Cint
    end
    wait_for_mirror(save.client, deadline)
end

"Waits, then lets go of the run and its staging memory. The run can be used again."
function Base.close(run::Run)
    client = @lock CLIENTS_LOCK swapfield!(run, :client, nothing)
    client === nothing && return
    failures = [drain(client); warn_of_policy(run, client; ending=true)]
    @lock CLIENTS_LOCK release(client)
    isempty(failures) || throw(typeof(failures[1])(join((f.message for f in failures), "; ")))
    return
end

"""
Makes `call`, which is given a client's handle and the checkpoint's name. Unless `mirror` is false,
libckpt passes the change on to the mirror in the background.
"""
function change(@nospecialize(call), run::Run, which, mirror::Bool)
    name, own = which_text(which), connected(run)
    wait_for_saves(own, Deadline(nothing)) # the checkpoint meant may be one that is being written
    client = mirror ? own : Client(run.store, run.socket, "")
    failure = failure_of(handle -> call(handle, name), client)
    mirror ? note_started(client) : finalize(client)
    warn_of_mirror(own)
    failure === nothing || throw(failure)
    return
end

"Names a checkpoint, which retention then keeps. With `mirror=false`, only the store changes."
function tag(run::Run, which, label; mirror::Bool=true)
    text = c_text(label, "a tag")
    change(run, which, mirror) do client, name
        @ccall gc_safe = true libckpt.ckpt_tag(
            client::Handle, run.name::Cstring, name::Cstring, text::Cstring
        )::Cint
    end
end

"Takes a tag off a checkpoint. With `mirror=false`, only the store changes."
function untag(run::Run, which, label; mirror::Bool=true)
    text = c_text(label, "a tag")
    change(run, which, mirror) do client, name
        @ccall gc_safe = true libckpt.ckpt_untag(
            client::Handle, run.name::Cstring, name::Cstring, text::Cstring
        )::Cint
    end
end

"""
Deletes a checkpoint, and returns once the mirror's copy is gone too, unless `mirror` is false. A
checkpoint that is tagged or being read needs `force`.
"""
function remove(run::Run, which; force::Bool=false, mirror::Bool=true)
    change(run, which, mirror) do client, name
        @ccall gc_safe = true libckpt.ckpt_remove(
            client::Handle, run.name::Cstring, name::Cstring, force::Bool
        )::Cint
    end
    mirror && wait_for_mirror(connected(run), Deadline(nothing))
    return
end
