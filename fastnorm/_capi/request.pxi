# A request gathers one function's arguments into a driver call, checking each as it goes.
#
# The first fault stays in `status`, and later steps are harmless, so a function needs no branches.
# The steps come in this order: begin, one over_* step, the arrays, then one run_* step.

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport isfinite
from libc.stdint cimport int64_t, uintptr_t
from libc.string cimport memset

from fastnorm._call cimport UNSCALED, Activation, Buffer, Call, DType, Scaling, item_size
from fastnorm._call cimport SAMPLE
from fastnorm._geometry cimport Axis

cdef enum:
    MAX_RANK = 64
    MAX_AXES = MAX_RANK + 1  # group norm splits one
    MAX_ARRAYS = 16

cdef Py_ssize_t MOST_VALUES = PY_SSIZE_T_MAX // 64  # so that no size in bytes overflows

# Bits that say how a call uses an array.
cdef enum:
    OPTIONAL = 0
    REQUIRED = 1
    WRITTEN = 2
    FULL_SIZE = 4


cdef struct Span:
    uintptr_t start, stop
    int dtype
    int use


cdef struct Request:
    int status
    Call call
    Settings settings
    int rank
    Axis axes[MAX_AXES]
    Py_ssize_t size  # of x, in elements
    int span_count
    Span spans[MAX_ARRAYS]


cdef inline bint require(Request* request, bint condition, int otherwise) noexcept nogil:
    """True while the request has no fault."""
    if request.status == SUCCESS and not condition:
        request.status = otherwise
    return request.status == SUCCESS


cdef void begin(
    Request* request, int rank, const Py_ssize_t* shape, const Options* options, int supported
) noexcept nogil:
    request.status = SUCCESS
    request.rank = request.span_count = 0
    request.size = 1
    memset(&request.call, 0, sizeof(Call))
    memset(&request.settings, 0, sizeof(Settings))
    request.call.centred = True
    take_shape(request, rank, shape)
    cdef const Settings* settings = <const Settings*>options
    if settings and require(request, settings.seal == INITIALIZED, UNINITIALIZED_OPTIONS):
        request.settings = settings[0]
        require(request, (request.settings.chosen & ~supported) == 0, UNSUPPORTED_OPTION)
        take_activation(request)
        take_mask(request)


cdef void take_shape(Request* request, int rank, const Py_ssize_t* shape) noexcept nogil:
    # An empty x still has statistics and weights, so a size of 0 does not excuse the others.
    cdef Py_ssize_t room = MOST_VALUES
    cdef int i
    require(request, 0 <= rank <= MAX_RANK, BAD_SHAPE)
    if not require(request, shape != NULL or rank == 0, NULL_POINTER):
        return
    for i in range(rank):
        if not require(request, 0 <= shape[i] <= room, BAD_SHAPE):
            return
        room //= max(shape[i], 1)
        request.size *= shape[i]
        request.axes[i] = Axis(
            size=shape[i], kept=False, weighted=False, masked=False, batch=i == 0, level=SAMPLE
        )
    request.rank = rank


cdef void take_activation(Request* request) noexcept nogil:
    cdef const Settings* settings = &request.settings
    require(request, NO_ACTIVATION <= settings.activation <= GELU_TANH, BAD_ACTIVATION)
    require(request, isfinite(settings.negative_slope), BAD_ACTIVATION)
    request.call.activation = <Activation>settings.activation
    request.call.negative_slope = settings.negative_slope


cdef void take_mask(Request* request) noexcept nogil:
    cdef const Py_ssize_t* shape = request.settings.mask_shape
    cdef Py_ssize_t size = 1
    cdef int i
    if request.settings.mask == NULL:
        return
    if not require(request, shape != NULL or request.rank == 0, NULL_POINTER):
        return
    for i in range(request.rank):
        if not require(request, shape[i] == 1 or shape[i] == request.axes[i].size, BAD_MASK_SHAPE):
            return
        request.axes[i].masked = shape[i] != 1
        size *= shape[i]
    array(request, request.settings.mask, UINT8, size, REQUIRED)
    request.call.mask = request.settings.mask


cdef void over_axes(Request* request, unsigned long long axes) noexcept nogil:
    cdef int i
    require(request, request.rank == MAX_RANK or axes >> request.rank == 0, BAD_AXIS)
    for i in range(request.rank):
        request.axes[i].weighted = axes >> i & 1
        request.axes[i].kept = not request.axes[i].weighted


cdef Axis* over_batch(Request* request, int channel_axis) noexcept nogil:
    """Keep the channels, and return their axis, or NULL after a fault."""
    if not require(request, -request.rank <= channel_axis < request.rank, BAD_AXIS):
        return NULL
    cdef Axis* channels = &request.axes[(channel_axis + request.rank) % request.rank]
    channels.kept = channels.weighted = True
    return channels


cdef Axis* over_instances(Request* request, int channel_axis) noexcept nogil:
    """Keep the samples too."""
    cdef Axis* channels = over_batch(request, channel_axis)
    if not require(request, channels != &request.axes[0], BAD_AXIS):
        return NULL
    request.axes[0].kept = True
    request.axes[0].weighted = request.settings.chosen & PER_SAMPLE != 0
    return channels


cdef void over_groups(Request* request, int channel_axis, Py_ssize_t num_groups) noexcept nogil:
    """Split the channels' axis into groups, which are kept, and a group's channels."""
    cdef Axis* groups = over_instances(request, channel_axis)
    cdef int i
    if groups == NULL:
        return
    cdef Py_ssize_t most = MOST_VALUES // max(request.axes[0].size, 1)  # Any number divides 0.
    if require(request, 0 < num_groups <= most and groups.size % num_groups == 0, BAD_NUM_GROUPS):
        for i in reversed(range(groups - &request.axes[0], request.rank)):
            request.axes[i + 1] = request.axes[i]
        request.rank += 1
        groups[0].size = num_groups
        groups[1].size //= num_groups
        groups[1].kept = False


cdef Buffer array(
    Request* request, const void* data, int dtype, Py_ssize_t count, int use
) noexcept nogil:
    """Check an array's pointer, and that its memory is its own if it or another is written."""
    cdef Py_ssize_t item = item_size(<DType>dtype)
    cdef Span span = Span(<uintptr_t>data, <uintptr_t>data + count * item, dtype, use)
    cdef int i
    if count > 0 and require(request, data != NULL or not use & REQUIRED, NULL_POINTER) and data:
        require(request, span.start & (item - 1) == 0, MISALIGNED_POINTER)
        for i in range(request.span_count):
            require(request, can_coexist(span, request.spans[i]), OVERLAPPING_ARRAYS)
        request.spans[request.span_count] = span
        request.span_count += 1
    return Buffer(<void*>data, <DType>dtype)


cdef inline bint can_coexist(Span a, Span b) noexcept nogil:
    if not (a.use | b.use) & WRITTEN or a.stop <= b.start or b.stop <= a.start:
        return True
    return a.use & b.use & (FULL_SIZE | WRITTEN) == FULL_SIZE and (
        a.start == b.start and a.dtype == b.dtype
    )


cdef inline bint is_float(int dtype) noexcept nogil:
    return FLOAT16 <= dtype <= FLOAT64


cdef Buffer full_size(Request* request, const void* data, int dtype, int use) noexcept nogil:
    require(request, is_float(dtype), BAD_DTYPE)
    return array(request, data, dtype, request.size, use | FULL_SIZE)


cdef Buffer per_statistic(Request* request, const void* data, int dtype, int use) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int i
    for i in range(request.rank):
        if request.axes[i].kept:
            count *= request.axes[i].size
    require(request, is_float(dtype) or data == NULL, BAD_DTYPE)
    return array(request, data, dtype, count, use)


cdef inline void* wide(Request* request, const void* data, int use) noexcept nogil:
    """Eight bytes for each statistic: a double or a count."""
    return per_statistic(request, data, FLOAT64, use).data


cdef Buffer per_weight(Request* request, const void* data, int dtype, int use) noexcept nogil:
    cdef Py_ssize_t count = 1
    cdef int i
    if data == NULL:
        return Buffer(NULL, <DType>FLOAT32)
    for i in range(request.rank):
        if request.axes[i].weighted:
            count *= request.axes[i].size
    require(request, is_float(dtype), BAD_DTYPE)
    return array(request, data, dtype, count, use)


cdef void take_input(Request* request, const void* x, int dtype) noexcept nogil:
    """x of a forward function, which may hold integers."""
    require(request, is_float(dtype) or UINT8 <= dtype <= UINT16, BAD_DTYPE)
    request.call.x = array(request, x, dtype, request.size, REQUIRED | FULL_SIZE)


cdef void take_sum(
    Request* request, const void* x, int dtype, const void* residual, int residual_dtype,
    void* total,
) noexcept nogil:
    cdef int wider = dtype if dtype == residual_dtype else max(dtype, residual_dtype, <int>FLOAT32)
    request.call.x = full_size(request, x, dtype, REQUIRED)
    request.call.residual = full_size(request, residual, residual_dtype, REQUIRED)
    request.call.total = full_size(request, total, wider, REQUIRED | WRITTEN)


cdef void take_gradient(
    Request* request, const void* dy, int dy_dtype, const void* dtotal, const void* x, int dtype
) noexcept nogil:
    request.call.dy = full_size(request, dy, dy_dtype, REQUIRED)
    request.call.dtotal = full_size(request, dtotal, dtype, OPTIONAL)
    request.call.x = full_size(request, x, dtype, REQUIRED)


cdef void take_parameters(
    Request* request, const void* weight, const void* bias, void* dweight, void* dbias, int dtype
) noexcept nogil:
    request.call.weight = per_weight(request, weight, dtype, OPTIONAL)
    request.call.bias = per_weight(request, bias, dtype, OPTIONAL)
    request.call.dweight = per_weight(request, dweight, dtype, WRITTEN)
    request.call.dbias = per_weight(request, dbias, dtype, WRITTEN)


cdef void take_running(
    Request* request, void* mean, void* var, int dtype, bint training, double momentum,
    bint unbiased,
) noexcept nogil:
    cdef Call* call = &request.call
    require(request, (mean == NULL) == (var == NULL), BAD_RUNNING_STATISTICS)
    require(request, 0 <= momentum <= 1, BAD_MOMENTUM)
    call.momentum = momentum
    call.unbiased = unbiased != 0
    if training:
        call.running_mean = per_statistic(request, mean, dtype, WRITTEN)
        call.running_var = per_statistic(request, var, dtype, WRITTEN)
    else:
        call.given_mean = per_statistic(request, mean, dtype, OPTIONAL)
        call.given_var = per_statistic(request, var, dtype, OPTIONAL)


cdef void take_moments(Request* request) noexcept nogil:
    cdef const Settings* settings = &request.settings
    if settings.chosen & MOMENTS:
        request.call.given_count = <int64_t*>wide(request, settings.count, REQUIRED)
        request.call.given_mean = per_statistic(request, settings.mean, FLOAT64, REQUIRED)
        request.call.given_var = per_statistic(request, settings.var, FLOAT64, REQUIRED)


cdef void take_eps(Request* request, double eps) noexcept nogil:
    require(request, eps >= 0 and isfinite(eps), BAD_EPS)
    request.call.eps = eps


cdef void take_scaling(Request* request, bint normalize_variance, int eps_mode) noexcept nogil:
    require(request, eps_mode == INSIDE_SQRT or eps_mode == OUTSIDE_SQRT, BAD_EPS_MODE)
    request.call.scaling = <Scaling>eps_mode if normalize_variance else UNSCALED
