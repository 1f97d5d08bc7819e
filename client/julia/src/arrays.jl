# Copies any AbstractArray to host memory and back. Only a plain Array is ever indexed or pointed
# at, because a GPU array is a DenseArray too, but its pointer is not a host address.

"""
Arrays that show the elements of another array, their root. To copy or restore a wrapper, the root
is copied and the same wrapper is put around the copy.
"""
const Wrapper = Union{
    SubArray,Adjoint,Transpose,Symmetric,Hermitian,PermutedDimsArray,
    Base.ReshapedArray,Base.ReinterpretArray,
}

root_of(@nospecialize(array)) = array isa Wrapper ? root_of(parent(array)) : array

"The wrappers of `array`, put around `root` in place of its own root."
over(@nospecialize(array), @nospecialize(root)) =
    array isa Wrapper ? rewrap(array, over(parent(array), root)) : root

rewrap(array::SubArray, inner) =
    view(inner, (inner isa Array ? map(host_index, array.indices) : array.indices)...)
rewrap(::Adjoint, inner) = Adjoint(inner)
rewrap(::Transpose, inner) = Transpose(inner)
rewrap(array::Symmetric, inner) = Symmetric(inner, Symbol(array.uplo))
rewrap(array::Hermitian, inner) = Hermitian(inner, Symbol(array.uplo))
rewrap(::PermutedDimsArray{T,N,order}, inner) where {T,N,order} = PermutedDimsArray(inner, order)
rewrap(array::Base.ReshapedArray, inner) = Base.ReshapedArray(inner, array.dims, array.mi)
rewrap(::Base.ReinterpretArray{T,N,S,A,reshaped}, inner) where {T,N,S,A,reshaped} =
    reshaped ? reinterpret(reshape, T, inner) : reinterpret(T, inner)

host_index(index) = index isa DenseArray ? to_array(index) : index

"The elements as an Array, which may be the argument itself."
function to_array(@nospecialize(array))
    array isa Array && return array
    root = root_of(array)
    if root !== array && !(root isa Array) && !Base.has_offset_axes(root)
        array = over(array, to_array(root))
    end
    Base.has_offset_axes(array) || return Array(array)
    return copyto!(Array{eltype(array)}(undef, size(array)), array)
end

"The array in host memory that libckpt can read. Copies only if the array is not there already."
function to_host(@nospecialize(array))
    array isa SubArray && array isa StridedArray && parent(array) isa Array && return array
    return to_array(array)
end

"""
Describes a host array to libckpt. Julia is column-major and checkpoints are row-major; libckpt
reorders by the strides, so every element keeps its index.
"""
function c_tensor(pins::Pins, elements::Elements, @nospecialize(array))
    push!(pins.objects, array)
    return CTensor(;
        dtype=pin(pins, elements.dtype),
        element_size=elements.size,
        dims=ndims(array),
        shape=pin(pins, collect(Int64, size(array))),
        strides=pin(pins, collect(Int64, strides(array)) * Base.elsize(array)),
        data=isempty(array) ? C_NULL : pointer(array),
    )
end

"An array of the type of `like` with the elements of `host`, or `nothing` if there is none."
function from_array(@nospecialize(like), @nospecialize(host::Array))
    T = typeof(like)
    host isa T && return host
    ways = (
        () -> copyto!(similar(like), host),
        () -> convert(T, host),
        () -> T(host),
        () -> Base.typename(T).wrapper(host),
        () -> host[1]:host[end],
        () -> host[1]:(host[2] - host[1]):host[end],
        () -> like,
    )
    for (index, way) in enumerate(ways)
        made = attempt(way)
        made isa T || continue
        # Reading a device's array back would double the cost of a load.
        index == 1 && made isa DenseArray && return made
        isequal(to_array(made), host) && return made
    end
    return nothing
end

row_major(@nospecialize(array::Array)) =
    ndims(array) < 2 ? vec(array) : vec(permutedims(array, ndims(array):-1:1))

function from_row_major(@nospecialize(items::Vector), shape::Vector{Int})
    reversed = reshape(items, Tuple(reverse(shape)))
    return length(shape) < 2 ? reversed : permutedims(reversed, length(shape):-1:1)
end
