# Reads and makes CuPy arrays. From the includer: View, element_of, find_extent and numpy_type_of.

cdef object CUPY = object(), cupy_array = None, current_device


cdef int read_cupy_array(View array, str name) except -1:
    global CUPY, cupy_array, current_device
    cdef int i
    if array.library is not CUPY:
        cupy = array.library.xp
        current_device, cupy_array = cupy.cuda.runtime.getDevice, cupy.ndarray
        CUPY = array.library  # Last, since another thread takes it to mean that all are set.
    cdef tuple shape = array.obj.shape, strides = array.obj.strides
    dtype, memory = array.obj.dtype, array.obj.data
    array.element, array.rank = element_of(dtype, name), len(shape)  # CuPy's limit is MAX_AXES.
    if not dtype.isnative:  # CuPy's own kernels ignore the order, so the bytes may be in either.
        raise TypeError(
            f"{name} is a byte-swapped CuPy array ({dtype.str}), which CuPy cannot compute with: "
            "convert it to native byte order on the host, before it goes to the GPU"
        )
    array.pointer, array.device, array.native = memory.ptr, memory.device_id, True
    for i in range(array.rank):
        array.sizes[i], array.steps[i] = shape[i], strides[i]
    find_extent(array)
    return 0


cdef new_cupy_array(int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, DType dtype):
    """On the current device."""
    steps = [strides[i] * item_size(dtype) for i in range(rank)]
    return cupy_array(as_tuple(rank, shape), numpy_type_of(dtype), None, steps)
