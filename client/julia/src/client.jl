# A libckpt client, and the promise that no background failure goes unheard: a client whose saves
# or pushes may be unfinished outlives its Run, and is drained when the process exits.

# A wait is cut into slices, between which the thread's other tasks run.
const SLICE_MS = 50

mutable struct Client
    handle::Handle
    const callers::Vector{Task} # those that are using the handle
    const mirror::Union{Mirror,Nothing}
    started::Int                # saves
    policy_sent::Bool
    unheard::Union{Error,Nothing}
end

const CLIENTS_LOCK = ReentrantLock() # of UNDRAINED, of each client's fields and each Run's client
const UNDRAINED = Set{Client}()

function Client(store, socket; staging_bytes=0, timeout_ms=0, mirror=nothing)
    pins, handle = Pins(), Ref(C_NULL)
    options = CClientOptions(;
        store=pin(pins, store), socket=pin(pins, socket), staging_bytes, timeout_ms
    )
    GC.@preserve pins checked() do
        @ccall libckpt.ckpt_client_open(options::Ref{CClientOptions}, handle::Ref{Handle})::Cint
    end
    return finalizer(release, Client(handle[], Task[], mirror, 0, false, nothing))
end

"Closes it, unless it is in use: then its finalizer will."
function release(client::Client)
    isempty(client.callers) || return
    handle, client.handle = client.handle, C_NULL
    @ccall gc_safe = true libckpt.ckpt_client_close(handle::Handle)::Cvoid
end

"Calls `use` with the handle, which another task's `close` leaves valid."
function with_handle(@nospecialize(use), client::Client)
    task = current_task()
    @lock CLIENTS_LOCK begin
        client.handle == C_NULL && throw(Invalid("the run was closed by another task"))
        push!(client.callers, task)
    end
    try
        return use(client.handle)
    finally
        @lock CLIENTS_LOCK deleteat!(client.callers, findlast(==(task), client.callers))
    end
end

"With a client that has no saves: waiting for a trainer's could take for ever."
function with_own_client(@nospecialize(use), store, socket, timeout_ms::Int)
    client = Client(store, socket; timeout_ms)
    try
        return use(client.handle)
    finally
        finalize(client)
    end
end

function note_started(client::Client)
    @lock CLIENTS_LOCK begin
        client.started += 1
        push!(UNDRAINED, client)
    end
end

function throw_unheard(client::Client)
    failure = @lock CLIENTS_LOCK swapfield!(client, :unheard, nothing)
    failure === nothing || throw(failure)
end

"`wait_ms` is a library call that waits at most so many milliseconds."
function wait_in_slices(@nospecialize(wait_ms), client::Client, deadline::Deadline)
    while true
        left = left_ms(deadline)
        try
            return checked(() -> wait_ms(clamp(left, 0, SLICE_MS)))
        catch failure
            # A policy is stored only with its checkpoint.
            failure isa Timeout || (client.policy_sent = false)
            failure isa Timeout && left > SLICE_MS || rethrow()
        end
        yield()
    end
end

function wait_for_saves(client::Client, deadline::Deadline)
    throw_unheard(client)
    with_handle(client) do handle
        wait_in_slices(client, deadline) do ms
            @ccall gc_safe = true libckpt.ckpt_client_wait(handle::Handle, ms::Int64)::Cint
        end
    end
end

"For the saves, and for their copies."
function wait_for_all(client::Client, deadline::Deadline)
    started = client.started
    wait_for_saves(client, deadline)
    client.mirror === nothing || wait_for_pushes(client.mirror, deadline)
    @lock CLIENTS_LOCK started == client.started && delete!(UNDRAINED, client)
    return
end

undrained() = @lock CLIENTS_LOCK collect(UNDRAINED)

"Lets the collector have the staging memory of runs that were dropped without a `wait`."
function forget_finished()
    for client in undrained()
        try
            wait_for_all(client, Deadline(0))
        catch failure
            failure isa Error || rethrow()
            failure isa Timeout || @lock CLIENTS_LOCK client.unheard = failure
        end
    end
end

"Waits for every save, and gives the failures that nobody has heard of."
function drain(client::Client)
    failures = Error[]
    while client.handle != C_NULL && @lock CLIENTS_LOCK client in UNDRAINED
        try
            wait_for_all(client, Deadline(nothing))
        catch failure
            failure isa Error || rethrow()
            push!(failures, failure)
        end
    end
    return failures
end

function drain_at_exit()
    failed = false
    for client in undrained()
        # A signal runs this hook on top of the call that it interrupted, which will never end.
        current_task() in client.callers && continue
        for failure in drain(client)
            println(stderr, "ckptd: a checkpoint was not saved: ", failure.message)
            failed = true
        end
    end
    failed && exit(1)
end
