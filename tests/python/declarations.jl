# Prints what the Julia package declares of libckpt, as a Python literal for test_declarations.py.

c_name(T) = "ckpt" * lowercase(replace(string(nameof(T))[2:end], r"[A-Z]" => s"_\0"))
is_c_struct(T) = T isa DataType && parentmodule(T) == Ckptd && contains(string(nameof(T)), r"^C[A-Z]")

function spelling(T)
    T == Cvoid && return "void"
    T == Cstring && return "char *"
    T <: Ref && return (eltype(T) == UInt8 ? "void" : spelling(eltype(T))) * " *"
    T <: Enum && return "int$(8sizeof(T))"
    T <: NTuple && return "char[$(sizeof(T))]"
    return is_c_struct(T) ? c_name(T) : lowercase(string(T))
end

function print_calls(code)
    code isa Expr || return
    foreach(print_calls, code.args)
    code.head == :macrocall && code.args[1] == Symbol("@ccall") || return
    call, result = code.args[end].args
    callee = call.args[1]
    callee isa Expr && callee.args[1] == :libckpt || return
    types = [result; [argument.args[2] for argument in call.args[2:end]]]
    spelled = String[spelling(Core.eval(Ckptd, each)) for each in types]
    println(("function", string(callee.args[2].value), spelled), ",")
end

function print_struct(T)
    fields = Any[]
    for (index, F) in enumerate(fieldtypes(T))
        name, offset = string(fieldname(T, index)), Int(fieldoffset(T, index))
        if F <: Ckptd.CSpan # a pointer and its count, which C has as two fields
            push!(fields, (name, offset, spelling(fieldtype(F, 1))))
            push!(fields, ("", offset + Int(fieldoffset(F, 2)), spelling(fieldtype(F, 2))))
        else
            push!(fields, (name, offset, spelling(F)))
        end
    end
    println("(\"struct\", \"$(c_name(T))\", ($(sizeof(T)), [$(join(fields, ", "))])),")
end

println("[")
for file in filter(endswith(".jl"), readdir(SOURCE; join=true))
    print_calls(Meta.parseall(read(file, String)))
end
for name in names(Ckptd; all=true)
    value = isdefined(Ckptd, name) ? getfield(Ckptd, name) : nothing
    is_c_struct(value) && print_struct(value)
    if value isa Enum && !(value isa Ckptd.Action) || name == :TREE_DEPTH_MAX
        println(("constant", string(name), Int(value)), ",")
    end
end
for (code, T) in Ckptd.ERRORS
    println(("error", string(nameof(T)), Int(code)), ",")
end
println("]")
