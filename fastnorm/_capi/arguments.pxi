# A C function's arguments, as steps of a request: see _core/request.pxd. What only pointers can
# get wrong is checked here. From the includer: capi.pxd's names, and options.pxi.

from libc.stdint cimport int64_t, uintptr_t

from fastnorm._call cimport INT64, UNSCALED, Buffer, Call, DType, Scaling, item_size
from fastnorm._core cimport request as steps
from fastnorm._core.request cimport (
    BIAS, FULL, MAX_RANK, STATISTIC, WEIGHT, Request, Role, Span, claim, over_axis, over_batch,
    over_groups, over_instances, require, shape_of, take_eps, take_parameter, wider,
)

# Bits that say how a call uses an array.
cdef enum:
    OPTIONAL = 0
    REQUIRED = 1
    WRITTEN = 2


cdef void begin(
    Request* request, int rank, const Py_ssize_t* shape, const Options* options, int supported
) noexcept nogil:
    cdef const Settings* settings = <const Settings*>options
    cdef bint lacks_shape = shape == NULL and 0 < rank <= MAX_RANK
    steps.begin(request, 0 if lacks_shape else rank, shape)
    require(request, not lacks_shape, NULL_POINTER)
    if settings == NULL:
        return
    if not require(request, settings.seal == INITIALIZED, UNINITIALIZED_OPTIONS):
        return
    require(request, (settings.chosen & ~supported) == 0, UNSUPPORTED_OPTION)
    steps.take_activation(request, settings.activation, settings.negative_slope)
    if settings.mask and require(request, settings.mask_shape != NULL or rank == 0, NULL_POINTER):
        steps.take_mask(request, settings.mask_shape)
        array(request, steps.MASK, settings.mask, UINT8, REQUIRED)
        request.call.mask = settings.mask


cdef void over_axes(Request* request, unsigned long long axes) noexcept nogil:
    cdef int axis = 0
    while axes:
        if axes & 1:
            over_axis(request, axis)
        axes >>= 1
        axis += 1


cdef Py_ssize_t count_of(const Request* request, Role role) noexcept nogil:
    cdef Py_ssize_t shape[MAX_RANK]
    cdef Py_ssize_t count = 1
    cdef int i
    for i in range(shape_of(request, role, shape)):
        count *= shape[i]
    return count


cdef Buffer array(Request* request, Role role, const void* data, int dtype, int use) noexcept nogil:
    """Check an array's pointer, and that its memory is its own if it or another is written."""
    cdef Py_ssize_t item = item_size(<DType>dtype), size = count_of(request, role) * item
    cdef uintptr_t start = <uintptr_t>data
    cdef Span span = Span(start, start + size, <DType>dtype, use & WRITTEN, role == FULL)
    if size and require(request, data != NULL or not use & REQUIRED, NULL_POINTER) and data:
        require(request, start & (item - 1) == 0, MISALIGNED_POINTER)
        require(request, claim(request, span), OVERLAPPING_ARRAYS)
    return Buffer(<void*>data, <DType>dtype)


cdef inline bint is_float(int dtype) noexcept nogil:
    return FLOAT16 <= dtype <= FLOAT64


cdef Buffer floats(
    Request* request, Role role, const void* data, int dtype, int use
) noexcept nogil:
    if data == NULL and role != FULL and not use & REQUIRED:
        return Buffer(NULL, <DType>FLOAT32)
    require(request, is_float(dtype), BAD_DTYPE)
    return array(request, role, data, dtype, use)


cdef inline void* wide(Request* request, const void* data, int use) noexcept nogil:
    """Eight bytes for each statistic: a double or a count."""
    return floats(request, STATISTIC, data, FLOAT64, use).data


cdef void take_input(Request* request, const void* x, int dtype) noexcept nogil:
    """x of a forward function, which may hold integers."""
    require(request, is_float(dtype) or UINT8 <= dtype <= UINT16, BAD_DTYPE)
    request.call.x = array(request, FULL, x, dtype, REQUIRED)


cdef void take_sum(
    Request* request, const void* x, int dtype, const void* residual, int residual_dtype,
    void* total,
) noexcept nogil:
    cdef int total_dtype = wider(<DType>dtype, <DType>residual_dtype)
    request.call.x = floats(request, FULL, x, dtype, REQUIRED)
    request.call.residual = floats(request, FULL, residual, residual_dtype, REQUIRED)
    request.call.total = floats(request, FULL, total, total_dtype, REQUIRED | WRITTEN)


cdef void take_gradient(
    Request* request, const void* dy, int dy_dtype, const void* dtotal, const void* x, int dtype
) noexcept nogil:
    request.call.dy = floats(request, FULL, dy, dy_dtype, REQUIRED)
    request.call.dtotal = floats(request, FULL, dtotal, dtype, OPTIONAL)
    request.call.x = floats(request, FULL, x, dtype, REQUIRED)


cdef void take_parameters(
    Request* request, const void* weight, const void* bias, void* dweight, void* dbias, int dtype,
    const Options* options,
) noexcept nogil:
    if weight or bias or dweight or dbias:
        take_parameter(request, WEIGHT, has_option(options, PER_SAMPLE))
        take_parameter(request, BIAS, has_option(options, PER_SAMPLE))
    request.call.weight = floats(request, WEIGHT, weight, dtype, OPTIONAL)
    request.call.bias = floats(request, BIAS, bias, dtype, OPTIONAL)
    request.call.dweight = floats(request, WEIGHT, dweight, dtype, WRITTEN)
    request.call.dbias = floats(request, BIAS, dbias, dtype, WRITTEN)


cdef void take_running(
    Request* request, void* mean, void* var, int dtype, bint training, double momentum,
    bint unbiased,
) noexcept nogil:
    cdef Call* call = &request.call
    steps.take_running(request, mean != NULL, var != NULL, momentum, unbiased)
    if training:
        call.running_mean = floats(request, STATISTIC, mean, dtype, WRITTEN)
        call.running_var = floats(request, STATISTIC, var, dtype, WRITTEN)
    else:
        call.given_mean = floats(request, STATISTIC, mean, dtype, OPTIONAL)
        call.given_var = floats(request, STATISTIC, var, dtype, OPTIONAL)


cdef void take_moments(Request* request, const Options* options) noexcept nogil:
    cdef const Settings* settings = <const Settings*>options
    if has_option(options, MOMENTS):
        request.call.given_count = Buffer(wide(request, settings.count, REQUIRED), INT64)
        request.call.given_mean = floats(request, STATISTIC, settings.mean, FLOAT64, REQUIRED)
        request.call.given_var = floats(request, STATISTIC, settings.var, FLOAT64, REQUIRED)


cdef void take_scaling(Request* request, bint normalize_variance, int eps_mode) noexcept nogil:
    require(request, eps_mode == INSIDE_SQRT or eps_mode == OUTSIDE_SQRT, BAD_EPS_MODE)
    request.call.scaling = <Scaling>eps_mode if normalize_variance else UNSCALED
