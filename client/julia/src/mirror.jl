# Copies a run's checkpoints to a remote in the background. Of those that are saved during a push,
# only the newest is copied next, then the best and those that a tag or keep_every keeps. A failing
# remote never stops a save.

# How long a first save waits to learn the remote's ids, if nothing has listed them.
const FIRST_LOOK_MS = 2000

const POLL_S = 0.005

struct Ticket
    id::Int
    step::Int
    kept::Bool
end

@kwdef mutable struct Mirror
    const address::String
    const run::String
    const lineage::Lineage
    const store::Union{String,Nothing}
    const socket::Union{String,Nothing}
    const keeps_best::Bool
    const keep_every::Int # or 0
    const lock::ReentrantLock = ReentrantLock() # of the fields below
    waiting::Vector{Ticket} = Ticket[]
    missed::Vector{Ticket} = Ticket[]       # what the next push must consider again
    busy::Bool = false
    saved::Bool = false
    floor::Union{Int,Nothing} = nothing     # the remote's highest id, before this job's
    failure::Union{Error,Nothing} = nothing # the last push's, if nobody has heard of it
    warning::Union{String,Nothing} = nothing
end

"A folder is made absolute, so that it outlasts a change of directory."
function mirror_address(given)
    address = c_text(something(given, get(ENV, "CKPT_MIRROR", "")), "mirror")
    isempty(address) && return nothing
    startswith(address, r"(?i:s3)://[\w.-]+(/|$)|file:///") && return address
    scheme = match(r"^[^/:]*:", address) # the rest is not shown: it may hold a password
    scheme === nothing && return abspath(expanduser(address))
    throw(Invalid(
        "the mirror that begins with \"$(scheme.match)\" is neither a folder nor " *
        "\"s3://BUCKET/PREFIX\"; credentials and endpoints go in AWS_* variables",
    ))
end

function mirror_list(mirror::Mirror, timeout_ms::Int)
    listed = remote_list(mirror.address, mirror.run, timeout_ms)
    highest = maximum(each -> each.id, listed; init=0)
    @lock mirror.lock if mirror.floor === nothing || !mirror.saved
        mirror.floor = max(highest, something(mirror.floor, 0))
        note(mirror.lineage, FOUND_ELSEWHERE, isempty(listed) ? nothing : last(listed))
    end
    return listed
end

"A first run begins so, but a mistyped name or a share that is not mounted looks the same."
function meet_missing_folder(mirror::Mirror)
    folder = replace(mirror.address, r"^file://" => "")
    isabspath(folder) && !ispath(folder) || return
    get(ENV, "SLURM_RESTART_COUNT", "0") in ("", "0") || throw(Unreachable(
        "the mirror $folder does not exist, though Slurm has requeued this job; mount its " *
        "share, or make the folder if nothing was saved there",
    ))
    @warn "the mirror $folder does not exist. If run \"$(mirror.run)\" should already be there, " *
          "stop the job: the path is mistyped, or its share is not mounted."

    # So that the job's next start finds it, even if this one saves nothing.
    haskey(ENV, "SLURM_JOB_ID") && try
        mkdir(folder; mode=0o700)
    catch failure
        failure isa Base.IOError || rethrow() # the first push says why
    end
    return
end

"New ids must be above this. A remote that is slow to say does not hold up training."
function id_floor(mirror::Mirror)
    if @lock mirror.lock mirror.floor === nothing && !mirror.saved
        try
            mirror_list(mirror, FIRST_LOOK_MS)
        catch failure
            failure isa Error || rethrow()
        end
    end
    return @lock mirror.lock something(mirror.floor, 0)
end

function enqueue(mirror::Mirror, tickets::Vector{Ticket})
    # Ctrl-C must not come between starting the job and noting that.
    disable_sigint() do
        @lock mirror.lock begin
            mirror.saved = true
            append!(mirror.waiting, tickets)
            mirror.busy || in_background(() -> push_waiting(mirror))
            mirror.busy = true
        end
    end
    return
end

function push_waiting(mirror::Mirror)
    while true
        tickets = @lock mirror.lock begin
            mirror.busy = !isempty(mirror.waiting)
            mirror.busy || return
            union(mirror.missed, swapfield!(mirror, :waiting, Ticket[]))
        end
        failure, missed = push_newest(mirror, tickets), tickets
        failure === nothing && ((failure, missed) = push_skipped(mirror, tickets))
        @lock mirror.lock begin
            mirror.failure, mirror.missed = failure, missed
            failure === nothing || (mirror.warning = failure.message)
        end
    end
end

"Gives the failure, if there is one."
function push_newest(mirror::Mirror, tickets::Vector{Ticket})
    for ticket in reverse(tickets)
        try
            check_id(mirror, ticket)
            push(mirror, ticket.id)
            prune(mirror)
            break
        catch cause
            cause isa NotFound && continue # its save failed, or retention was faster
            return not_copied(mirror, "step $(ticket.step)", cause)
        end
    end
    return nothing
end

function best_id(mirror::Mirror)
    mirror.keeps_best || return nothing
    try
        return with_own_client(mirror.store, mirror.socket, 0) do client
            with_opened(info_of, client, mirror.run, "best", COpenOptions(; timeout_ms=0)).id
        end
    catch cause
        cause isa NotFound ? nothing : rethrow()
    end
end

"Those that must be copied. Gives the failure, if there is one, and what is to be tried again."
function push_skipped(mirror::Mirror, tickets::Vector{Ticket})
    failure, best = nothing, missing
    for (index, ticket) in enumerate(tickets[1:(end - 1)])
        try
            best === missing && (best = best_id(mirror))
            ticket.kept || ticket.id == best || continue
            check_id(mirror, ticket)
            push(mirror, ticket.id)
            prune(mirror)
        catch cause
            cause isa NotFound && continue
            failure = not_copied(mirror, "step $(ticket.step)", cause)
            mendable = !(cause isa Union{Conflict,Damaged})
            mendable && return failure, tickets[index:end]
        end
    end
    return failure, Ticket[]
end

function not_copied(mirror::Mirror, what::String, cause)
    kind, reason = cause isa Error ? (typeof(cause), cause.message) : (Failed, repr(cause))
    return kind("$what of run \"$(mirror.run)\" was not copied to $(mirror.address): $reason")
end

"Under a lower id it would not be the newest there, and a resume would pass it by."
function check_id(mirror::Mirror, ticket::Ticket)
    (@lock mirror.lock mirror.floor) === nothing && mirror_list(mirror, 0)
    floor = @lock mirror.lock mirror.floor
    ticket.id > floor || throw(Conflict(
        "it got id $(ticket.id) while the remote did not answer, and the remote has ids up to " *
        "$floor; the next save will be copied",
    ))
end

function push(mirror::Mirror, id::Int)
    which = "id:$id"
    with_own_client(mirror.store, mirror.socket, 0) do client
        checked() do
            @ccall gc_safe = true libckpt.ckpt_push(
                client::Handle, mirror.run::Cstring, which::Cstring, mirror.address::Cstring,
                C_NULL::Ptr{Cvoid},
            )::Cint
        end
    end
end

function prune(mirror::Mirror)
    try
        checked() do
            @ccall gc_safe = true libckpt.ckpt_remote_prune(
                mirror.address::Cstring, mirror.run::Cstring, C_NULL::Ptr{CPair}, 0::Csize_t,
                C_NULL::Ptr{Cvoid},
            )::Cint
        end
    catch failure
        failure isa Error || rethrow()
        warning = "$(mirror.address) has the checkpoint, but was not pruned: $(failure.message)"
        @lock mirror.lock mirror.warning = warning
    end
end

"A failing remote must not go unnoticed until the end."
function warn_of_trouble(mirror::Mirror)
    warning = @lock mirror.lock swapfield!(mirror, :warning, nothing)
    warning === nothing || @warn warning
    return
end

"Repeats a push whose failure has been heard of."
function try_again(mirror::Mirror)
    @lock mirror.lock begin
        mirror.busy || mirror.failure !== nothing || isempty(mirror.missed) ||
            enqueue(mirror, mirror.missed)
    end
    return
end

"Throws a failure once."
function wait_for_pushes(mirror::Mirror, deadline::Deadline)
    while @lock mirror.lock mirror.busy
        left_ms(deadline) > 0 || throw(Timeout(
            "timed out waiting until run \"$(mirror.run)\" is copied to $(mirror.address); " *
            "that goes on",
        ))
        Libc.systemsleep(POLL_S) # `sleep` needs the event loop, which a signal may have interrupted
        yield()
    end
    failure = @lock mirror.lock begin
        mirror.failure === nothing || (mirror.warning = nothing)
        swapfield!(mirror, :failure, nothing)
    end
    failure === nothing || throw(failure)
    warn_of_trouble(mirror)
end
