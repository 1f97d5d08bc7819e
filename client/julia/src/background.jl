# Threads for library calls that block for long. A task would not do: it would hold up one of the
# trainer's threads, and with a single thread it would not start until the training loop yields.
# Julia never frees what it keeps for a thread, so they are used again.

const JOBS = Channel{Any}(Inf)
const IDLE_THREADS = Threads.Atomic{Int}(0)

function serve_jobs(::Ptr{Cvoid})::Ptr{Cvoid}
    while true
        invokelatest(take!(JOBS))
        Threads.atomic_add!(IDLE_THREADS, 1)
    end
end

"`job` must not throw."
function in_background(@nospecialize(job))
    if Threads.atomic_sub!(IDLE_THREADS, 1) <= 0
        Threads.atomic_add!(IDLE_THREADS, 1)
        thread, entry = Ref{Culong}(0), @cfunction(serve_jobs, Ptr{Cvoid}, (Ptr{Cvoid},))
        status = @ccall pthread_create(
            thread::Ref{Culong}, C_NULL::Ptr{Cvoid}, entry::Ptr{Cvoid}, C_NULL::Ptr{Cvoid}
        )::Cint
        status == 0 || throw(Failed("cannot start a thread: $(Libc.strerror(status))"))
    end
    put!(JOBS, job)
    return
end
