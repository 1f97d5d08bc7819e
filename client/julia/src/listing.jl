# Lists and opens checkpoints. A Checkpoint is a copy of libckpt's struct ckpt_info, so it stays
# valid after the list or the checkpoint that it came from is closed.

"One entry of `ckpt ls RUN`."
struct Checkpoint
    id::Int
    uuid::String
    step::Int
    time::Float64 # seconds since 1970
    complete::Bool
    healthy::Bool # has neither diverged nor is damaged
    damaged::Bool
    thinned::Bool
    abandoned::Bool # a rollback or a restart has left it behind
    logical_bytes::Int
    metrics::Dict{String,Float64}
    tags::Vector{String}
    json::String # all of it and more, as `ckpt ls RUN --json` has it
end

function Checkpoint(pointer::Ptr{CInfo})
    info = unsafe_load(pointer)
    metrics = Dict(unsafe_string(m.name) => m.value for m in items_of(info.metrics))
    tags = String[unsafe_string(tag) for tag in items_of(info.tags)]
    json = unsafe_string(info.json)
    return Checkpoint(
        info.id, unsafe_string(info.uuid), info.step, info.time, info.complete, info.healthy,
        info.damaged, info.thinned, info.abandoned, info.logical_bytes, metrics, tags, json,
    )
end

"Calls `use` with an open checkpoint, which retention cannot delete until `use` returns."
function with_opened(
    @nospecialize(use), client::Handle, run::String, which::String, options::COpenOptions
)
    opened = Ref(C_NULL)
    try
        checked() do
            @ccall gc_safe = true libckpt.ckpt_open(
                client::Handle, run::Cstring, which::Cstring, options::Ref{COpenOptions},
                opened::Ref{Handle},
            )::Cint
        end
        return use(opened[])
    finally
        @ccall gc_safe = true libckpt.ckpt_close(opened[]::Handle)::Cvoid
    end
end

info_of(opened::Handle) =
    Checkpoint(@ccall libckpt.ckpt_checkpoint_info(opened::Handle)::Ptr{CInfo})

Base.show(io::IO, c::Checkpoint) = print(io, "Checkpoint(id=", c.id, ", step=", c.step, ")")

"The checkpoints in the store and on the client's mirror; none if the run does not exist."
function list_run(client::Handle, run::String)
    list = Ref(C_NULL)
    try
        checked() do
            @ccall gc_safe = true libckpt.ckpt_list_open(
                client::Handle, run::Cstring, list::Ref{Handle}
            )::Cint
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
