# A run's lineage as libckpt keeps it: which program this is, and what it has restored and saved.

mutable struct Lineage
    const handle::Handle
end

function Lineage(run::String)
    pins, handle = Pins(), Ref(C_NULL)
    options = CLineageOptions(; script=pin(pins, isempty(PROGRAM_FILE) ? nothing : PROGRAM_FILE))
    GC.@preserve pins checked() do
        @ccall libckpt.ckpt_lineage_new(
            run::Cstring, options::Ref{CLineageOptions}, handle::Ref{Handle}
        )::Cint
    end
    free(lineage) = @ccall libckpt.ckpt_lineage_free(lineage.handle::Handle)::Cvoid
    return finalizer(free, Lineage(handle[]))
end

function note(lineage::Lineage, event::Event, checkpoint::Union{Checkpoint,Nothing}=nothing)
    json = checkpoint === nothing ? C_NULL : checkpoint.json
    GC.@preserve lineage checked() do
        @ccall libckpt.ckpt_lineage_note(lineage.handle::Handle, event::Event, json::Cstring)::Cint
    end
end

saved_by_this_job(checkpoint::Checkpoint) =
    @ccall libckpt.ckpt_saved_by_this_job(checkpoint.json::Cstring)::Bool
