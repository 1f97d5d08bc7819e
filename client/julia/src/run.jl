# A run: the checkpoints of one training job.

"One entry of `ckpt ls RUN`."
struct Checkpoint
    id::Int
    step::Int
    time::Float64 # seconds since 1970
    complete::Bool
    healthy::Bool
    thinned::Bool
    logical_bytes::Int
    metrics::Dict{String,Float64}
    tags::Vector{String}
    json::String # all of it and more, as `ckpt ls RUN --json` has it
end

function Checkpoint(pointer::Ptr{CInfo})
    info = unsafe_load(pointer)
    metrics = Dict(unsafe_string(m.name) => m.value for m in items_of(info.metrics))
    tags = String[unsafe_string(tag) for tag in items_of(info.tags)]
    return Checkpoint(
        info.id, info.step, info.time, info.complete, info.healthy, info.thinned,
        info.logical_bytes, metrics, tags, unsafe_string(info.json),
    )
end

Base.show(io::IO, c::Checkpoint) = print(io, "Checkpoint(id=", c.id, ", step=", c.step, ")")

"""
    Run(name; keep_last, keep_every, keep_best, keep_within, keep_daily, max_size, thin,
        skip, store, socket, staging_bytes)
    Run(f, name; ...)

Saves to and restores from the run `name`. Creating one does not reach the daemon. The second form
calls `f(run)`, then closes it.

The `keep_*`, `max_size` and `thin` options are those of `ckpt policy`, and replace the run's policy
at the first save. `skip` has patterns of keys that are neither saved nor restored. `store` and
`socket` override `CKPT_STORE` and `CKPT_SOCKET`. `staging_bytes` caps the shared memory through
which a state passes. `run.restored` is the `Checkpoint` that the last `load` read.
"""
mutable struct Run
    const name::String
    const policy::Rules
    const skip::Vector{String}
    const store::Union{String,Nothing}
    const socket::Union{String,Nothing}
    const staging_bytes::Int
    client::Union{Client,Nothing}
    restored::Union{Checkpoint,Nothing}
end

function Run(
    name::Union{AbstractString,Symbol};
    keep_last=nothing, keep_every=nothing, keep_best=nothing, keep_within=nothing,
    keep_daily=nothing, max_size=nothing, thin=nothing,
    skip=nothing, store=nothing, socket=nothing, staging_bytes=nothing,
)
    @nospecialize
    open_library()
    staging_bytes === nothing || staging_bytes isa Integer && staging_bytes > 0 ||
        throw(Invalid("staging_bytes must be a positive integer, not $(repr(staging_bytes))"))
    policy = (; keep_last, keep_every, keep_best, keep_within, keep_daily, max_size, thin)
    path(given) = given === nothing ? nothing : abspath(c_text(given, "a path"))
    return Run(
        c_text(name, "a run's name"), policy_rules(policy), texts(skip, "a pattern"),
        path(store), path(socket), something(staging_bytes, 0), nothing, nothing,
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

function connected(run::Run)::Client
    run.client === nothing && forget_finished()
    @lock CLIENTS_LOCK begin
        run.client === nothing && (run.client = Client(run.store, run.socket, run.staging_bytes))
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
    # Sent once, so that `ckpt policy` can change it under a running job.
    policy = client.policy_sent ? Rules() : run.policy
    options = save_options(
        pins, named_values(metrics, "metrics"), named_values(meta, "meta"),
        texts(tags, "a tag"), policy, timeout_field(timeout),
    )
    pending = finalizer(free, Save(Ref(C_NULL), client, step_number(step), 0))
    root = encode(Encoder(; skip=[run.skip; texts(skip, "a pattern")]), state, "")
    GC.@preserve pins with_state(built -> start_save(pending, run.name, built, options), root)
    return pending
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

Returns once every save of the run, or that one, is durable; or throws why it is not. After a
`Timeout` the save goes on.
"""
function Base.wait(run::Run; timeout=nothing)
    client = run.client
    client === nothing || wait_for_saves(client, timeout)
    return
end

function Base.wait(save::Save; timeout=nothing)
    GC.@preserve save wait_in_slices(save.client, timeout) do ms
        @ccall gc_safe = true libckpt.ckpt_save_wait(save.handle[]::Handle, ms::Int64)::Cint
    end
end

"Waits, then lets go of the run and its staging memory. It can be used again."
function Base.close(run::Run)
    client = @lock CLIENTS_LOCK swapfield!(run, :client, nothing)
    client === nothing && return
    failures = drain(client)
    @lock CLIENTS_LOCK release(client)
    isempty(failures) || throw(typeof(failures[1])(join((f.message for f in failures), "; ")))
    return
end

"""
    load(run, which="latest"; like, skip, timeout)

The state of a checkpoint: a step, "latest", "healthy", "best", "id:N" or a tag.

With `like`, the result is a new state of the template's types, or a `Mismatch`; the template is
never changed. Without, arrays come as `Array`s and structs as `NamedTuple`s.
"""
function load(run::Run, which="latest"; like=nothing, skip=nothing, timeout=nothing)
    @nospecialize
    patterns = [run.skip; texts(skip, "a pattern")]
    template = Ref{Any}(like) # or the closure would be compiled for each type of state
    return with_checkpoint(run, which_text(which), timeout_field(timeout)) do checkpoint
        info = Checkpoint(@ccall libckpt.ckpt_checkpoint_info(checkpoint::Handle)::Ptr{CInfo})
        reader = Reader(checkpoint)
        matcher, title = Matcher(; reader, skip=patterns), "$(run.name)@$(info.step)"
        plan = plan_for(matcher, template[], stored_root(reader), "")
        throw_differences(matcher, title)
        read_wanted(reader)
        state = rebuild(matcher, plan)
        throw_differences(matcher, title)
        run.restored = info
        return state
    end
end

"Retention leaves the checkpoint alone while `use` runs."
function with_checkpoint(use, run::Run, which::String, timeout_ms::Int)
    options, checkpoint = COpenOptions(; timeout_ms), Ref(C_NULL)
    with_handle(connected(run)) do client
        try
            checked() do
                @ccall gc_safe = true libckpt.ckpt_open(
                    client::Handle, run.name::Cstring, which::Cstring,
                    options::Ref{COpenOptions}, checkpoint::Ref{Handle},
                )::Cint
            end
            return use(checkpoint[])
        finally
            @ccall gc_safe = true libckpt.ckpt_close(checkpoint[]::Handle)::Cvoid
        end
    end
end

"The run's `Checkpoint`s, oldest first, once the saves under way have ended. A fresh run has none."
function checkpoints(run::Run)
    list = Ref(C_NULL)
    try
        with_handle(connected(run)) do client
            checked() do
                @ccall gc_safe = true libckpt.ckpt_list_open(
                    client::Handle, run.name::Cstring, list::Ref{Handle}
                )::Cint
            end
        end
        count = @ccall libckpt.ckpt_list_count(list[]::Handle)::Csize_t
        entry(i) = @ccall libckpt.ckpt_list_get(list[]::Handle, (i - 1)::Csize_t)::Ptr{CInfo}
        return Checkpoint[Checkpoint(entry(i)) for i in 1:count]
    catch failure
        failure isa NotFound || rethrow()
        return Checkpoint[]
    finally
        @ccall libckpt.ckpt_list_close(list[]::Handle)::Cvoid
    end
end

function change(call, run::Run, which)
    wait(run) # the checkpoint meant may be one that is still being written
    name = which_text(which)
    with_handle(client -> checked(() -> call(client, name)), connected(run))
end

for (verb, meaning) in (
    :tag => "Names a checkpoint, which retention then keeps.",
    :untag => "Takes a tag off a checkpoint.",
)
    @eval @doc $meaning function $verb(run::Run, which, label)
        text = c_text(label, "a tag")
        change(run, which) do client, name
            @ccall gc_safe = true libckpt.$(Symbol(:ckpt_, verb))(
                client::Handle, run.name::Cstring, name::Cstring, text::Cstring
            )::Cint
        end
    end
end

"Deletes a checkpoint. One that is tagged or being read needs `force`."
function remove(run::Run, which; force::Bool=false)
    change(run, which) do client, name
        @ccall gc_safe = true libckpt.ckpt_remove(
            client::Handle, run.name::Cstring, name::Cstring, force::Bool
        )::Cint
    end
end
