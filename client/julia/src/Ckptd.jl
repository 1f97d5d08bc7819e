"""
Checkpoints through ckptd: `save(run, step, state)`, `load(run; like=state)` and `wait(run)`.
"""
module Ckptd

using Libdl: dlopen
using LinearAlgebra: Adjoint, Hermitian, Symmetric, Transpose

export Run, save, load, checkpoints
public Save, Checkpoint, Raw, tag, untag, remove
public Error, NotFound, Invalid, Unsupported, StoreFull, Damaged, Busy, Timeout, Denied, Failed
public Mismatch, Unreachable, Conflict

include("errors.jl")
include("library.jl")
include("deadline.jl")
include("listing.jl")
include("lineage.jl")
include("background.jl")
include("mirror.jl")
include("client.jl")

# Every model is a type of its own. Compiling the walks for each would take longer than they run.
@nospecialize
include("nodes.jl")
include("scalars.jl")
include("elements.jl")
include("encode.jl")
include("state.jl")
include("stored.jl")
include("decode.jl")
include("match.jl")
include("rebuild.jl")
@specialize

include("arrays.jl")
include("options.jl")
include("run.jl")
include("search.jl")
include("revise.jl")

# Hooks run last to first, so this one follows any of the user's that saves.
__init__() = atexit(drain_at_exit)

end
