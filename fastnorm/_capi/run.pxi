# Plans a checked request, and runs it on the CPU, with a stand-in for what does not fit the loops.
# From the includer: capi.pxd's names, options.pxi and arguments.pxi.

from libc.stdint cimport int64_t
from libc.stdlib cimport free, malloc

from fastnorm._call cimport Buffer, Call, DType, item_size
from fastnorm._core.request cimport Frame, Part, frame_of, has_part, plan
from fastnorm._cpu cimport driver
from fastnorm._elementwise cimport Loop, StridedCall, add_loop, start_loops

ctypedef bint (*Driver)(const Call* call) noexcept nogil

cdef enum:
    INPUTS = 5
    ARRAYS = 8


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
    if request.status != SUCCESS:
        return request.status
    plan(request, NULL)
    cdef bint is_irregular = request.reordered or request.call.mask != NULL
    cdef bint done = run_staged(request, engine) if is_irregular else engine(&request.call)
    return SUCCESS if done else OUT_OF_MEMORY


cdef bint run_staged(Request* request, Driver engine) noexcept nogil:
    cdef Call* call = &request.call
    cdef Buffer mask = Buffer(<void*>call.mask, <DType>UINT8)
    cdef Buffer* arrays[ARRAYS]
    cdef void* own[ARRAYS]
    cdef Frame frame
    cdef Role role
    cdef bint done = True
    cdef int i
    arrays = [
        &mask, &call.x, &call.residual, &call.dy, &call.dtotal, &call.y, &call.total, &call.dx
    ]
    for i in range(ARRAYS):
        own[i] = arrays[i].data
        role = FULL if i else steps.MASK
        if own[i] != NULL and done and count_of(request, FULL) > 0:
            frame_of(request, role, &frame)
            if frame.repeats or request.reordered:
                arrays[i].data = malloc(frame.size * item_size(arrays[i].dtype))
                done = arrays[i].data != NULL
                if done and i < INPUTS:
                    copy(request, role, own[i], arrays[i][0], False)
    call.mask = <unsigned char*>mask.data
    done = done and engine(call)
    for i in range(ARRAYS):
        if arrays[i].data != own[i]:
            if done and i >= INPUTS:
                copy(request, FULL, own[i], arrays[i][0], True)
            free(arrays[i].data)
    return done


cdef void copy(
    const Request* request, Role role, void* own, Buffer stand_in, bint back
) noexcept nogil:
    """From the caller's array, which is in C order, to its stand-in, or `back`."""
    cdef Py_ssize_t item = item_size(stand_in.dtype)
    cdef StridedCall call
    cdef const Part* part
    cdef Frame frame
    cdef Loop loop = Loop(1, [0, 0, 0, 0])
    cdef int i, axis
    call.data = [NULL, NULL, NULL, NULL]
    call.data[back], call.data[not back] = <char*>own, <char*>stand_in.data
    call.x_type, call.y_type, call.inverse = stand_in.dtype, stand_in.dtype, False
    call.x_item = call.y_item = item
    frame_of(request, role, &frame)
    start_loops(&call)
    for i in reversed(range(request.part_count)):
        part = &request.parts[i]
        loop.size = part.size if frame.steps[i] else 1
        loop.step[back] = item * has_part(request, role, part)
        loop.step[not back] = item * frame.steps[i]
        for axis in range(part.axis + 1, request.rank):
            loop.step[back] *= frame.shape[axis]
        if i + 1 < request.part_count and part[1].axis == part.axis:
            loop.step[back] *= part[1].size
        add_loop(&call, loop)
    driver.rescale(&call)
