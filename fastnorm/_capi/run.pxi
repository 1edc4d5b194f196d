# Plans a checked request, copies what does not fit the loops, and runs it on the CPU.
# From the includer: capi.pxd's names, options.pxi and arguments.pxi.

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from fastnorm._call cimport Buffer, Call, item_size
from fastnorm._core.request cimport MAX_PARTS, Frame, Part, frame_of, has_part, plan
from fastnorm._cpu cimport driver

ctypedef bint (*Driver)(const Call* call) noexcept nogil

cdef enum:
    FULL_SIZE_INPUTS = 4
    FULL_SIZE_ARRAYS = 7


# A walk over a caller's array, in the order in which the driver needs its elements.
cdef struct Walk:
    int rank
    Py_ssize_t size[MAX_PARTS]
    Py_ssize_t step[MAX_PARTS]  # in elements


cdef int run_forward(
    Request* request, double eps, void* y, double* mean, double* rstd, const Options* options
) noexcept nogil:
    cdef Call* call = &request.call
    cdef int dtype = call.x.dtype
    take_eps(request, eps)
    take_moments(request, options)
    call.y = floats(request, FULL, y, dtype if is_float(dtype) else FLOAT32, WRITTEN)
    call.mean = <double*>wide(request, mean, WRITTEN)
    call.rstd = <double*>wide(request, rstd, WRITTEN)
    return run(request, driver.forward)


cdef int run_moments(Request* request, long long* count, double* mean, double* var) noexcept nogil:
    request.call.count = <int64_t*>wide(request, count, WRITTEN)
    request.call.var = <double*>wide(request, var, WRITTEN)
    return run_forward(request, 0, NULL, mean, NULL, NULL)


cdef int run_backward(
    Request* request, const double* mean, const double* rstd, void* dx, const Options* options
) noexcept nogil:
    cdef Call* call = &request.call
    call.frozen = call.frozen or has_option(options, MOMENTS)
    call.mean = <double*>wide(request, mean, REQUIRED if call.centred else OPTIONAL)
    call.rstd = <double*>wide(request, rstd, REQUIRED)
    call.dx = floats(request, FULL, dx, call.x.dtype, WRITTEN)
    return run(request, driver.backward)


cdef int run(Request* request, Driver engine) noexcept nogil:
    cdef Call* call = &request.call
    cdef void* mask_copy = NULL
    cdef Walk walk
    cdef bint done
    if request.status != SUCCESS:
        return request.status
    plan(request, NULL)
    if call.mask and needs_copy(request, steps.MASK, &walk):
        mask_copy = gathered(&walk, <void*>call.mask, 1)
        if mask_copy == NULL:
            return OUT_OF_MEMORY
        call.mask = <unsigned char*>mask_copy
    if request.reordered and needs_copy(request, FULL, &walk):
        done = run_on_copies(call, &walk, engine)
    else:
        done = engine(call)
    free(mask_copy)
    return SUCCESS if done else OUT_OF_MEMORY


cdef bint needs_copy(const Request* request, Role role, Walk* walk) noexcept nogil:
    """For an array in C order. `walk` is set to the way through it."""
    cdef const Part* part
    cdef Frame frame
    cdef int i, axis
    frame_of(request, role, &frame)
    walk.rank = request.part_count
    for i in reversed(range(walk.rank)):
        part = &request.parts[i]
        walk.size[i] = part.size if frame.steps[i] else 1
        walk.step[i] = has_part(request, role, part)
        for axis in range(part.axis + 1, request.rank):
            walk.step[i] *= frame.shape[axis]
        if i + 1 < walk.rank and part[1].axis == part.axis:
            walk.step[i] *= part[1].size
    return (frame.repeats or request.reordered) and count_of(request, FULL) > 0


cdef bint run_on_copies(Call* call, const Walk* walk, Driver engine) noexcept nogil:
    cdef Buffer* arrays[FULL_SIZE_ARRAYS]
    cdef void* originals[FULL_SIZE_ARRAYS]
    cdef Py_ssize_t item
    cdef bint done = True
    cdef int i
    arrays[0], arrays[1], arrays[2], arrays[3] = &call.x, &call.residual, &call.dy, &call.dtotal
    arrays[4], arrays[5], arrays[6] = &call.y, &call.total, &call.dx
    for i in range(FULL_SIZE_ARRAYS):
        originals[i] = arrays[i].data
        if originals[i]:
            item = item_size(arrays[i].dtype)
            if i < FULL_SIZE_INPUTS:
                arrays[i].data = gathered(walk, originals[i], item)
            else:
                arrays[i].data = malloc(length(walk) * item)
            done &= arrays[i].data != NULL
    done = done and engine(call)
    for i in range(FULL_SIZE_ARRAYS):
        if done and i >= FULL_SIZE_INPUTS and originals[i]:
            item = item_size(arrays[i].dtype)
            transfer(walk, 0, <char*>originals[i], <char*>arrays[i].data, item, True)
        free(arrays[i].data)
    return done


cdef Py_ssize_t length(const Walk* walk) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int i
    for i in range(walk.rank):
        count *= walk.size[i]
    return count


cdef void* gathered(const Walk* walk, void* original, Py_ssize_t item) noexcept nogil:
    """A dense copy for the caller to free, or NULL."""
    cdef void* copy = malloc(length(walk) * item)
    if copy:
        transfer(walk, 0, <char*>original, <char*>copy, item, False)
    return copy


cdef char* transfer(
    const Walk* walk, int axis, char* original, char* copy, Py_ssize_t item, bint back
) noexcept nogil:
    """Copy to a dense array, or back from it, and return the end of what was visited there."""
    cdef Py_ssize_t i
    if axis == walk.rank:
        memcpy(original if back else copy, copy if back else original, item)
        return copy + item
    for i in range(walk.size[axis]):
        copy = transfer(walk, axis + 1, original + i * walk.step[axis] * item, copy, item, back)
    return copy
