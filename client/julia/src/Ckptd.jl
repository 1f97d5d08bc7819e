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
include("client.jl")

# These files walk a caller's state. Every model is a type of its own, and compiling the walks for
# each type would take longer than running them.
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
include("load.jl")

# Exit hooks run last to first, so this hook runs after any hook in which the user saves.
__init__() = atexit(drain_at_exit)

end
