# Converts values without children, such as numbers, strings and symbols, to Nodes and back. A type
# that a checkpoint names is looked up only in the tables here, and never evaluated.

const INTEGERS = Dict{String,DataType}(
    type_name(T) => T for T in (Base.BitInteger_types..., BigInt)
)
const FLOATS = Dict{String,DataType}(type_name(T) => T for T in (Float16, Float32, Float64))
const COMPLEXES = Dict{String,DataType}(
    "Base.Complex{$T}" => Complex{T} for T in (Float16, Float32, Float64)
)
const BIGFLOAT_BITS_MAX = 1 << 24

const Scalar = Union{
    Nothing,Missing,Bool,Base.BitInteger,BigInt,Base.IEEEFloat,BigFloat,
    ComplexF16,ComplexF32,ComplexF64,AbstractString,Symbol,Char,Enum,Type,
}

is_scalar(value) = value isa Scalar

function scalar_node(value)
    type = value isa Union{Nothing,Bool,Int64,Float64} ? "" : type_name(typeof(value))
    value isa Union{Nothing,Missing} && return Node(; kind=NONE, type)
    value isa Bool && return Node(; kind=BOOL, value)
    if value isa Integer
        small = typemin(Int64) <= value <= typemax(Int64)
        return Node(; kind=small ? INT : BIGINT, type, value=small ? Int64(value) : big(value))
    end
    value isa Base.IEEEFloat && return Node(; kind=FLOAT, type, value=Float64(value))
    if value isa Complex
        type = value isa ComplexF64 ? "" : "Base.Complex{$(typeof(value.re))}"
        return Node(; kind=COMPLEX, type, value=ComplexF64(value))
    end
    value isa AbstractString && return Node(; kind=STRING, value=String(value))
    node = Node(; kind=STRING, type, value=string(value))
    value isa BigFloat && (node.notes["precision"] = scalar_node(precision(value)))
    return node
end

"A scalar node's value, in the type that it was saved from if that is one of Julia's own."
function scalar_value(node::Node)
    kind, type, value = node.kind, node.type, node.value
    kind == NONE && return type == "Base.Missing" ? missing : nothing
    kind == FLOAT && return get(FLOATS, type, Float64)(value)
    kind == COMPLEX && return get(COMPLEXES, type, ComplexF64)(value)
    kind == STRING && return text_value(node)
    kind == BYTES && return Vector{UInt8}(value)
    kind == INT || kind == BIGINT || return value
    # Python's integers have no type; a 128-bit one comes as a BigInt.
    return something(exactly(get(INTEGERS, type, typeof(value)), value), value)
end

function text_value(node::Node)
    type, text = node.type, node.value::String
    type == "Core.Symbol" && !('\0' in text) && return Symbol(text)
    type == "Core.Char" && length(text) == 1 && return text[1]
    if type == type_name(BigFloat) && haskey(node.notes, "precision")
        bits = node.notes["precision"].value
        sound = bits isa Int && 0 < bits <= BIGFLOAT_BITS_MAX
        sound && tryparse(BigFloat, text) !== nothing && return BigFloat(text; precision=bits)
    end
    return text
end

"`value` as a `T`, or `nothing` if that would change it."
function exactly(T::Type, value)
    value isa T && return value
    if T <: Number && value isa Number
        converted = attempt(() -> convert(T, value))
        return isequal(converted, value) ? converted : nothing
    end
    value isa Union{String,Symbol} || return nothing
    text = String(value)
    T <: AbstractString && return attempt(() -> convert(T, text))
    T === Symbol && return attempt(() -> Symbol(text))
    T === Char && return length(text) == 1 ? text[1] : nothing
    T <: Enum || return nothing
    index = findfirst(member -> string(member) == text, collect(instances(T)))
    return index === nothing ? nothing : instances(T)[index]
end

"What `make` gives, or `nothing` if it throws."
function attempt(make)
    try
        return make()
    catch cause
        cause isa Union{InterruptException,OutOfMemoryError} && rethrow()
        return nothing
    end
end
