# A libckpt client, and the promise that no failure in the background goes unreported. A client
# whose saves, or their copies to the mirror, may be unfinished outlives its Run, and the process
# waits for that client at exit.

# A wait is cut into slices, between which the thread's other tasks run.
const SLICE_MS = 50

mutable struct Client
    handle::Handle
    const callers::Vector{Task}    # the tasks that are using the handle
    started::Int                   # counts the calls that left work in the background
    policy_sent::Bool
    unheard::Union{Error,Nothing}  # a save's failure that has yet to be thrown
    uncopied::Union{Error,Nothing} # why the mirror was behind when the client was drained
end

# The lock guards UNDRAINED, the fields of every Client, and the `client` field of every Run.
const CLIENTS_LOCK = ReentrantLock()
const UNDRAINED = Set{Client}()

function Client(store, socket, mirror; staging_bytes=0)
    pins, handle = Pins(), Ref(C_NULL)
    options = CClientOptions(;
        store=pin(pins, store), socket=pin(pins, socket), mirror=pin(pins, mirror), staging_bytes
    )
    GC.@preserve pins checked() do
        @ccall libckpt.ckpt_client_open(options::Ref{CClientOptions}, handle::Ref{Handle})::Cint
    end
    return finalizer(release, Client(handle[], Task[], 0, false, nothing, nothing))
end

"Closes the client. If a task is still using it, the client's finalizer closes it later."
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

"The failure of `call`, which is given the handle and makes one call of libckpt; or `nothing`."
function failure_of(@nospecialize(call), client::Client)
    try
        with_handle(handle -> checked(() -> call(handle)), client)
    catch failure
        failure isa Error ? failure : rethrow()
    end
end

"Logs what libckpt has to say of the mirror though no call has failed, such as that it is down."
function warn_of_mirror(client::Client)
    notice = failure_of(handle -> @ccall(libckpt.ckpt_mirror_notice(handle::Handle)::Cint), client)
    notice === nothing || @warn notice.message
    return
end

"Makes `close` and the exit wait for what the client has left to the daemon or to the mirror."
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

"Repeats `wait_ms`, a call of libckpt that waits at most so many milliseconds, until the deadline."
function wait_in_slices(@nospecialize(wait_ms), deadline::Deadline)
    while true
        left = left_ms(deadline)
        try
            return checked(() -> wait_ms(clamp(left, 0, SLICE_MS)))
        catch failure
            failure isa Timeout && left > SLICE_MS || rethrow()
        end
        yield()
    end
end

"As `wait_in_slices`, for a call that waits for saves."
function wait_until_durable(@nospecialize(wait_ms), client::Client, deadline::Deadline)
    try
        wait_in_slices(wait_ms, deadline)
    catch failure
        # A policy is stored only with its checkpoint, so the next save must send the policy again.
        failure isa Error && !(failure isa Timeout) && (client.policy_sent = false)
        rethrow()
    end
end

function wait_for_saves(client::Client, deadline::Deadline)
    throw_unheard(client)
    with_handle(client) do handle
        wait_until_durable(client, deadline) do ms
            @ccall gc_safe = true libckpt.ckpt_client_settle(handle::Handle, ms::Int64)::Cint
        end
    end
end

"Unlike a failed save, a failed copy is tried again, and thrown again, by every call."
function wait_for_mirror(client::Client, deadline::Deadline)
    if client.handle == C_NULL # a Save may be waited for after its Run was closed
        return client.uncopied === nothing ? nothing : throw(client.uncopied)
    end
    with_handle(client) do handle
        wait_in_slices(deadline) do ms
            @ccall gc_safe = true libckpt.ckpt_mirror_wait(
                handle::Handle, C_NULL::Ptr{Cvoid}, ms::Int64
            )::Cint
        end
    end
end

"`started` is the client's count from before a wait, during which another task may have saved."
function note_drained(client::Client, started::Int)
    @lock CLIENTS_LOCK started == client.started && delete!(UNDRAINED, client)
    return
end

undrained() = @lock CLIENTS_LOCK collect(UNDRAINED)

"Lets the collector have the staging memory of runs that were dropped without a `wait`."
function forget_finished()
    for client in undrained()
        started, is_durable = client.started, false
        try
            wait_for_saves(client, Deadline(0))
            is_durable = true
            wait_for_mirror(client, Deadline(0))
            note_drained(client, started)
        catch failure
            failure isa Error || rethrow()
            is_durable || failure isa Timeout || @lock CLIENTS_LOCK client.unheard = failure
        end
    end
end

"Waits for every save and its copy, and gives the failures that have yet to be thrown."
function drain(client::Client)
    failures = Error[]
    while client.handle != C_NULL && @lock CLIENTS_LOCK client in UNDRAINED
        started, is_durable = client.started, false
        try
            wait_for_saves(client, Deadline(nothing))
            is_durable = true
            wait_for_mirror(client, Deadline(nothing))
        catch failure
            failure isa Error || rethrow()
            push!(failures, failure)
            is_durable && (client.uncopied = failure)
        end
        is_durable && note_drained(client, started)
    end
    return failures
end

function drain_at_exit()
    failed = false
    for client in undrained()
        # A signal runs this hook on top of the call that it interrupted, which will never end.
        current_task() in client.callers && continue
        for failure in drain(client)
            println(stderr, "ckptd: a checkpoint was not saved, or not mirrored: ", failure.message)
            failed = true
        end
    end
    failed && exit(1)
end
