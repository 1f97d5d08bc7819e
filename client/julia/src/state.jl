# Builds libckpt's ckpt_state from Nodes. The calls here are not checked, because libckpt keeps the
# first failure in the state and reports it when the save starts.

struct State
    handle::Handle
    pins::Pins
    tensors::Dict{Int,Handle} # by tie
end

"Calls `use` with a ckpt_state, and keeps the arrays that it points at alive until `use` returns."
function with_state(use, root::Node)
    handle, pins = @ccall(libckpt.ckpt_state_new()::Handle), Pins()
    handle == C_NULL && throw(OutOfMemoryError())
    GC.@preserve pins try
        node = add_node(State(handle, pins, Dict{Int,Handle}()), root)
        @ccall libckpt.ckpt_state_set_root(handle::Handle, node::Handle)::Cvoid
        return use(handle)
    finally
        @ccall libckpt.ckpt_state_free(handle::Handle)::Cvoid
    end
end

function add_node(state::State, node::Node)::Handle
    type = pin(state.pins, isempty(node.type) ? nothing : node.type)
    made = node.kind == TENSOR ? add_tensor(state, node, type) : add_value(state.handle, node, type)
    for child in node.children
        key = child.key === nothing ? C_NULL : add_node(state, child.key)
        @ccall libckpt.ckpt_attach(
            state.handle::Handle, made::Handle, key::Handle, add_node(state, child)::Handle
        )::Cvoid
    end
    node.tie == 0 || node.kind == TENSOR || add_note(state, made, "tie", scalar_node(node.tie))
    for (name, note) in node.notes
        add_note(state, made, name, note)
    end
    return made
end

function add_note(state::State, node::Handle, name::String, note::Node)
    @ccall libckpt.ckpt_attach_note(
        state.handle::Handle, node::Handle, name::Cstring, add_node(state, note)::Handle
    )::Cvoid
end

function add_tensor(state::State, node::Node, type::Ptr{UInt8})
    if node.tie != 0 && haskey(state.tensors, node.tie)
        return @ccall libckpt.ckpt_new_tie(
            state.handle::Handle, type::Ptr{UInt8}, state.tensors[node.tie]::Handle
        )::Handle
    end
    tensor = c_tensor(state.pins, node.elements, node.value)::CTensor
    return state.tensors[node.tie] = @ccall libckpt.ckpt_new_tensor(
        state.handle::Handle, type::Ptr{UInt8}, tensor::Ref{CTensor}
    )::Handle
end

function add_value(state::Handle, node::Node, type::Ptr{UInt8})
    kind = node.kind
    if kind == BOOL || kind == INT
        integer = Int64(node.value)::Int64
        @ccall libckpt.ckpt_new_int(
            state::Handle, kind::Kind, type::Ptr{UInt8}, integer::Int64
        )::Handle
    elseif kind == FLOAT || kind == COMPLEX
        z = ComplexF64(node.value)::ComplexF64
        @ccall libckpt.ckpt_new_float(
            state::Handle, kind::Kind, type::Ptr{UInt8}, z.re::Float64, z.im::Float64
        )::Handle
    elseif kind == STRING || kind == BIGINT
        text = string(node.value)::String
        @ccall libckpt.ckpt_new_text(
            state::Handle, kind::Kind, type::Ptr{UInt8}, text::Ptr{UInt8}, sizeof(text)::Csize_t
        )::Handle
    else
        @ccall libckpt.ckpt_new_node(state::Handle, kind::Kind, type::Ptr{UInt8})::Handle
    end
end
