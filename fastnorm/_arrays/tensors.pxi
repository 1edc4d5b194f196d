# Reads a torch tensor: an ordinary one through DLPack's C functions, any other by its attributes.
# From the includer: View, Element, element_called, find_extent and read_description.

from cpython.object cimport PyObject
from cpython.pycapsule cimport PyCapsule_GetPointer
from libc.stdint cimport int32_t, int64_t, uint8_t, uint16_t, uint32_t, uint64_t

from fastnorm._call cimport DType

from fastnorm._arrays.outputs import HUGE_BYTES

cdef size_t LARGE = HUGE_BYTES

cdef enum:
    DLPACK_CPU = 1
    DLPACK_CUDA = 2


# DLPack 1.3's tensor, and its table of functions that read one without making a capsule.
cdef struct DLTensor:
    char* data
    int32_t device_type, device_id, ndim
    uint8_t code, bits
    uint16_t lanes
    int64_t* shape
    int64_t* strides
    uint64_t byte_offset


cdef struct DLPackExchange:
    uint32_t major, minor
    void* unused[4]
    int (*view)(PyObject* tensor, DLTensor* view) except -1


cdef object TORCH = object(), Tensor = None, Parameter = None
# Each lookup of these would cost a few percent of a small call.
cdef object is_grad_enabled, is_neg, storage_offset, untyped_storage, empty_like, forward_ad
cdef tuple signs_of_tracing
cdef const DLPackExchange* exchange
cdef dict torch_elements = {}  # by DLPack's code and bits


cdef meet_torch(library):
    global TORCH, Tensor, Parameter, exchange, signs_of_tracing
    global is_grad_enabled, is_neg, storage_offset, untyped_storage, empty_like, forward_ad
    torch = library.xp
    is_grad_enabled, forward_ad = torch.is_grad_enabled, torch.autograd.forward_ad
    storage_offset, untyped_storage = torch.Tensor.storage_offset, torch.Tensor.untyped_storage
    is_neg, empty_like = torch.Tensor.is_neg, torch.empty_like
    TORCH, signs_of_tracing = library, library.signs_of_tracing
    capsule = getattr(torch.Tensor, "__dlpack_c_exchange_api__", None)
    if type(capsule).__name__ == "PyCapsule":  # Under an older torch, no tensor counts as plain.
        exchange = <const DLPackExchange*>PyCapsule_GetPointer(capsule, "dlpack_exchange_api")
        if exchange.major == 1 and exchange.view != NULL:
            Tensor, Parameter = torch.Tensor, torch.nn.Parameter


cdef inline bint is_plain_tensor(obj) noexcept:
    return type(obj) is Tensor or type(obj) is Parameter


cdef int refuse_tracers(View array, str name) except -1:
    if array.library is TORCH:
        for sign in signs_of_tracing:
            if sign():
                TORCH.refuse_tracers(name)
    return 0


cdef bint is_model_for(
    View x, int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, DType dtype
) noexcept:
    """Whether `empty_like`, torch's quickest way to allocate, will do for a result."""
    return (
        is_plain_tensor(x.obj) and x.native and x.element.dtype == dtype
        and x.has_shape(rank, shape) and x.has_strides(strides) and 0 < x.stop - x.start < LARGE
    )


cdef uintptr_t address_of(tensor) except? 0:
    """0 if the tensor needs a closer look."""
    cdef DLTensor found
    try:
        exchange.view(<PyObject*>tensor, &found)
    except (BufferError, RuntimeError):
        return 0
    return <uintptr_t>found.data + found.byte_offset


cdef bint read_by_dlpack(View array, str name) except -1:
    """False if the tensor needs a closer look."""
    cdef DLTensor found
    cdef int i
    tensor = array.obj
    if is_neg(tensor):
        return False
    try:
        exchange.view(<PyObject*>tensor, &found)
    except (BufferError, RuntimeError):
        return False
    if found.data == NULL or found.ndim > MAX_AXES or forward_ad._current_level >= 0:
        return False
    if found.device_type != DLPACK_CPU and found.device_type != DLPACK_CUDA:
        return False
    key = found.code << 8 | found.bits
    element = torch_elements.get(key)
    if element is None:
        spelling = str(tensor.dtype).removeprefix("torch.")
        element = torch_elements[key] = element_called(spelling, name)
    array.element, array.rank = <Element>element, found.ndim
    array.pointer, array.native = <uintptr_t>found.data + found.byte_offset, True
    array.device = HOST if found.device_type == DLPACK_CPU else found.device_id
    for i in range(found.ndim):
        array.sizes[i], array.steps[i] = found.shape[i], found.strides[i] * array.element.size
    find_extent(array)
    return True


cdef bint has_memory(View array) except -1:
    """A tensor keeps its shape when its storage is freed or shrunk, as FSDP does."""
    if array.start == array.stop:
        return True
    cdef uintptr_t base = array.pointer - <uintptr_t>storage_offset(array.obj) * array.element.size
    return base and array.stop <= base + <uintptr_t>untyped_storage(array.obj).nbytes()


cdef int read_tensor(View array, str name) except -1:
    if array.library is not TORCH:
        meet_torch(array.library)
    if not (
        is_plain_tensor(array.obj) and not (is_grad_enabled() and array.obj.requires_grad)
        and read_by_dlpack(array, name)
    ):
        read_description(array, name)
    if not has_memory(array):
        raise ValueError(
            f"{name} has shape {array.shape}, but has no memory behind all of it: its storage has "
            "been freed or shrunk, or it stands for a traced value, which needs fastnorm.torch"
        )
    return 0


cdef View view_of_tensor(tensor):
    if Tensor is None:
        meet_torch(library_of(tensor))
    cdef View array = View.__new__(View)
    array.obj, array.library, array.writable = tensor, TORCH, True
    try:
        is_ordinary = is_plain_tensor(tensor) and read_by_dlpack(array, "x") and has_memory(array)
    except TypeError:  # No kernel reads its type.
        return None
    return array if is_ordinary else None
