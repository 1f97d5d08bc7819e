# A Deadline spreads a caller's timeout over a series of calls.

struct Deadline
    limit_ms::Int # 0 means no limit
    start_ns::UInt64
end

"Starts the clock. `timeout` is in seconds, or `nothing` for no limit."
function Deadline(timeout)
    (timeout === nothing || timeout == Inf) && return Deadline(0, 0)
    timeout isa Real && timeout >= 0 ||
        throw(Invalid("timeout must be nothing or a number of seconds, not $(repr(timeout))"))
    return Deadline(max(1, ceil(Int, min(Float64(timeout), 1e12) * 1000)), time_ns())
end

function left_ms(deadline::Deadline)
    deadline.limit_ms == 0 && return typemax(Int)
    return deadline.limit_ms - Int((time_ns() - deadline.start_ns) ÷ 10^6)
end

"The time left, as a `timeout_ms` field of libckpt, where 0 means no limit."
timeout_field(deadline::Deadline) = deadline.limit_ms == 0 ? 0 : max(1, left_ms(deadline))
