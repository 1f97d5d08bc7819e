# One timeout for a series of calls.

struct Deadline
    limit_ms::Int # 0: none
    start_ns::UInt64
end

"`timeout` is a caller's: seconds, or nothing."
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

"What is left, as a `timeout_ms` field, where 0 means no limit."
timeout_field(deadline::Deadline) = deadline.limit_ms == 0 ? 0 : max(1, left_ms(deadline))
