# Checks the arguments of a Run and of a save, and converts them to what libckpt takes.

const Rules = Vector{Pair{String,String}}

function step_number(step)
    step isa Integer && 0 <= step <= typemax(Int64) ||
        throw(Invalid("a step is a whole number from 0 to 2^63 - 1, not $(repr(step))"))
    return Int64(step)
end

which_text(which) =
    which isa Number ? string(step_number(which)) : c_text(which, "a checkpoint's name")

"""
The mirror's address; "" if the mirror is turned off, and `nothing` if none is named. A folder is
made absolute, so that it outlasts a change of directory.
"""
function mirror_address(given)
    address = c_text(something(given, get(ENV, "CKPT_MIRROR", "")), "mirror")
    isempty(address) && return given === nothing ? nothing : ""
    startswith(address, r"(?i:s3)://[\w.-]+(/|$)|file:///") && return address
    scheme = match(r"^[^/:]*:", address) # the rest is not shown: it may hold a password
    scheme === nothing && return abspath(expanduser(address))
    throw(Invalid(
        "the mirror that begins with \"$(scheme.match)\" is neither a folder nor " *
        "\"s3://BUCKET/PREFIX\"; credentials and endpoints go in AWS_* variables",
    ))
end

function as_list(@nospecialize(given))
    given === nothing && return []
    return given isa Union{AbstractVector,AbstractSet,Tuple} ? collect(Any, given) : Any[given]
end

texts(@nospecialize(given), what::String) = String[c_text(text, what) for text in as_list(given)]

"The `name => value` pairs in a named tuple, a dict or a list of pairs."
function named_values(@nospecialize(given), what::String)
    given isa NamedTuple && return fields_of(given)
    list = given isa AbstractDict ? collect(Any, given) : as_list(given)
    all(item -> item isa Pair, list) ||
        throw(Invalid("$what must be a named tuple, a dict or pairs, not $(repr(given))"))
    return Pair{Any,Any}[c_text(name, "a name in $what") => value for (name, value) in list]
end

"Each rule as `ckpt policy` takes it; libckpt checks them."
function policy_rules(@nospecialize(options::NamedTuple))
    rules = Rules()
    for (name, given) in fields_of(options)
        for value in (given isa AbstractDict ? collect(Any, given) : as_list(given))
            text = value isa Pair ? "$(value.first):$(value.second)" : string(value)
            name == "keep_within" && value isa Real && (text = "$(round(Int, value))s")
            push!(rules, replace(name, '_' => '-') => c_text(text, name))
        end
    end
    return rules
end

function c_metric(pins::Pins, name::String, @nospecialize(value))
    value isa Real || throw(Invalid("the metric \"$name\" is a $(typeof(value)), not one number"))
    return CMetric(pin(pins, name), Float64(value))
end

function c_pairs(pins::Pins, pairs::Vector)
    text(value) = pin(pins, c_text(string(value), "metadata"))
    return pin_span(pins, CPair[CPair(text(name), text(value)) for (name, value) in pairs])
end

function save_options(pins::Pins, metrics::Vector, meta::Vector, tags, policy::Rules; others...)
    return CSaveOptions(;
        metrics=pin_span(pins, CMetric[c_metric(pins, name, value) for (name, value) in metrics]),
        meta=c_pairs(pins, meta),
        versions=c_pairs(pins, ["julia" => string(VERSION)]),
        tags=pin_span(pins, Ptr{UInt8}[pin(pins, tag) for tag in tags]),
        policy=c_pairs(pins, policy),
        others...,
    )
end
