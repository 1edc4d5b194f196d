# Fits a checked request to the driver's loops, copying what does not fit, and runs it.

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc
from libc.string cimport memcpy

from fastnorm._cpu cimport driver
from fastnorm._call cimport Buffer, Call, item_size
from fastnorm._geometry cimport Axis, fit

ctypedef bint (*Driver)(const Call* call) noexcept nogil

cdef enum:
    FULL_SIZE_INPUTS = 4
    FULL_SIZE_ARRAYS = 7


# A walk over a caller's array, in the order in which the driver needs its elements.
cdef struct Walk:
    int rank
    Py_ssize_t size[MAX_AXES]
    Py_ssize_t step[MAX_AXES]  # in elements


cdef int run_forward(
    Request* request, double eps, void* y, double* mean, double* rstd
) noexcept nogil:
    cdef Call* call = &request.call
    cdef int dtype = call.x.dtype
    take_eps(request, eps)
    take_moments(request)
    call.y = full_size(request, y, dtype if is_float(dtype) else FLOAT32, WRITTEN)
    call.mean = <double*>wide(request, mean, WRITTEN)
    call.rstd = <double*>wide(request, rstd, WRITTEN)
    return run(request, driver.forward)


cdef int run_moments(Request* request, long long* count, double* mean, double* var) noexcept nogil:
    request.call.count = <int64_t*>wide(request, count, WRITTEN)
    request.call.var = <double*>wide(request, var, WRITTEN)
    return run_forward(request, 0, NULL, mean, NULL)


cdef int run_backward(
    Request* request, const double* mean, const double* rstd, void* dx
) noexcept nogil:
    cdef Call* call = &request.call
    call.frozen = call.frozen or request.settings.chosen & MOMENTS != 0
    call.mean = <double*>wide(request, mean, REQUIRED if call.centred else OPTIONAL)
    call.rstd = <double*>wide(request, rstd, REQUIRED)
    call.dx = full_size(request, dx, call.x.dtype, WRITTEN)
    return run(request, driver.backward)


cdef int run(Request* request, Driver engine) noexcept nogil:
    cdef Call* call = &request.call
    cdef Walk values, mask
    cdef int i
    if request.status != SUCCESS:
        return request.status
    if not (call.weight.data or call.bias.data or call.dweight.data or call.dbias.data):
        for i in range(request.rank):
            request.axes[i].weighted = False

    start_walks(request, &values, &mask)
    cdef bint fits = fit(request.axes, request.rank, &call.loops)
    if not fits:
        move_kept_axes_first(request, &values, &mask)
        fit(request.axes, request.rank, &call.loops)

    cdef void* mask_copy = NULL
    if call.mask and request.size and (spans_more(request, &mask) or not fits):
        mask_copy = gathered(&mask, <void*>call.mask, 1)
        if mask_copy == NULL:
            return OUT_OF_MEMORY
        call.mask = <unsigned char*>mask_copy
    cdef bint done = engine(call) if fits or not request.size else run_on_copies(
        call, &values, engine
    )
    free(mask_copy)
    return SUCCESS if done else OUT_OF_MEMORY


cdef void start_walks(const Request* request, Walk* values, Walk* mask) noexcept nogil:
    cdef Py_ssize_t step = 1, mask_step = 1
    cdef int i
    values.rank = mask.rank = request.rank
    for i in reversed(range(request.rank)):
        values.size[i] = mask.size[i] = request.axes[i].size
        values.step[i] = step
        mask.step[i] = mask_step if request.axes[i].masked else 0
        step *= request.axes[i].size
        mask_step *= request.axes[i].size if request.axes[i].masked else 1


cdef void move_kept_axes_first(Request* request, Walk* values, Walk* mask) noexcept nogil:
    """The sort is stable, so the statistics and the weights keep their order."""
    cdef Axis* axes = request.axes
    cdef int i, at
    for i in range(request.rank):
        at = i
        while at > 0 and axes[at].kept and not axes[at - 1].kept:
            axes[at], axes[at - 1] = axes[at - 1], axes[at]
            swap_with_previous(values, at)
            swap_with_previous(mask, at)
            at -= 1


cdef inline void swap_with_previous(Walk* walk, int at) noexcept nogil:
    walk.size[at], walk.size[at - 1] = walk.size[at - 1], walk.size[at]
    walk.step[at], walk.step[at - 1] = walk.step[at - 1], walk.step[at]


cdef bint spans_more(const Request* request, Walk* mask) noexcept nogil:
    """Limit the walk to the loops that the mask varies along. True if it repeats within one."""
    cdef bint repeats = False
    cdef int i
    for i in range(request.rank):
        if not request.call.loops.mask_stride[<int>request.axes[i].level]:
            mask.size[i] = 1
        repeats |= mask.size[i] > 1 and not request.axes[i].masked
    return repeats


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
