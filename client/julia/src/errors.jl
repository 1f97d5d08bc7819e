# The exceptions that the package throws, and libckpt's error codes for them.

"The supertype of every failure. Each has a `message`."
abstract type Error <: Exception end

for (name, meaning) in (
    :NotFound => "No such run or checkpoint.",
    :Invalid => "A bad argument.",
    :Unsupported => "A value that cannot be saved or restored.",
    :StoreFull => "The disk, the store's size or the user's quota is used up.",
    :Damaged => "Stored data fails its check.",
    :Busy => "Another process writes the run, or the checkpoint is in use.",
    :Timeout => "The time given ran out.",
    :Denied => "The daemon does not allow this user to do that.",
    :Conflict => "The run has another history or project, or a later job has gone on with it.",
    :Unreachable => "The mirror does not answer, keeps failing, or does not exist.",
    :Failed => "Any other failure, such as a library or a daemon that cannot be reached.",
)
    @eval @doc $meaning struct $name <: Error
        message::String
    end
end

"The checkpoint does not fit `like`. The differences are listed as dotted keys."
struct Mismatch <: Error
    message::String
    missing::Vector{String} # in `like`, not in the checkpoint
    unused::Vector{String}  # in the checkpoint, not in `like`
    changed::Vector{String} # of another shape, element type or kind
end

Base.showerror(io::IO, error::Error) =
    print(io, "Ckptd.", nameof(typeof(error)), ": ", error.message)

const ERRORS = Dict{Cint,DataType}(
    Libc.ESRCH => NotFound,
    Libc.EINVAL => Invalid,
    Libc.EOPNOTSUPP => Unsupported,
    Libc.ENOSPC => StoreFull,
    Libc.EDQUOT => StoreFull,
    Libc.EBADMSG => Damaged,
    Libc.EBUSY => Busy,
    Libc.ETIMEDOUT => Timeout,
    Libc.EPERM => Denied,
    Libc.EEXIST => Conflict,
    Libc.ENXIO => Unreachable,
    Libc.EHOSTUNREACH => Unreachable,
)

"The first line of an exception from a caller's own method. Ctrl-C is thrown on instead."
function cause_text(cause)
    cause isa InterruptException && throw(cause)
    return first(split(sprint(showerror, cause), '\n'))
end
