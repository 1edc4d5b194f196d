# A request is one call while it is checked and planned. The Python entry and the C API both fill
# one, by these steps in this order: begin, one over_* step, the take_* steps, plan.
#
# The first fault stays in `status`, and later steps are harmless, so a caller needs no branches.

from libc.stdint cimport uintptr_t

from fastnorm._call cimport FLOAT32, Call, DType, Level

cdef enum:
    MAX_RANK = 64
    MAX_PARTS = MAX_RANK + 1
    MAX_SPANS = 16

# These values are published in capi.pxd.
cdef enum:
    SUCCESS = 0
    BAD_SHAPE = 6
    BAD_AXIS = 7
    BAD_NUM_GROUPS = 8
    BAD_EPS = 9
    BAD_MOMENTUM = 11
    BAD_RUNNING_STATISTICS = 12
    BAD_ACTIVATION = 13
    BAD_MASK_SHAPE = 14

ctypedef unsigned long long AxisSet  # a bit for each of x's axes


# What an array is to the call, which decides its shape and how it must lie.
cdef enum Role:
    FULL, STATISTIC, WEIGHT, BIAS, MASK, ROLES


# An axis of x. Group norm's channel axis has two parts: the groups, and the channels in each.
cdef struct Part:
    Py_ssize_t size
    Level level
    unsigned char axis
    char kept      # not reduced
    char weighted  # the weight or the bias varies along it
    char masked    # the mask varies along it


# The memory of one array.
cdef struct Span:
    uintptr_t start, stop
    DType dtype
    bint written, full_size


cdef struct Request:
    int status
    Call call
    int rank
    Py_ssize_t shape[MAX_RANK]
    AxisSet axes[<int>ROLES]  # along which an array of each role varies
    AxisSet parameter_axes    # along which a weight would
    int channel_axis
    Py_ssize_t groups  # 0 unless the channel axis has two parts
    int span_count
    Span spans[MAX_SPANS]

    # The plan
    int memory_order[MAX_RANK]  # x's axes, outermost first
    int part_count
    Part parts[MAX_PARTS]  # in the loops' order
    bint reordered         # which is not x's, so each full-size array needs a copy


# How an array must lie for the kernels. Strides and steps count elements.
cdef struct Frame:
    int rank
    Py_ssize_t shape[MAX_RANK]
    Py_ssize_t strides[MAX_RANK]
    # A loop that takes several parts indexes an array by all of them or by none. So the kernels
    # may need an array repeated along parts that it lacks, and then no strides will do.
    bint repeats
    Py_ssize_t steps[MAX_PARTS]  # of the repeated array; 0 along a part that it does not span
    Py_ssize_t size  # of that array, unless it is empty


cdef inline bint require(Request* request, bint condition, int otherwise) noexcept nogil:
    """True while the request has no fault."""
    if request.status == SUCCESS and not condition:
        request.status = otherwise
    return request.status == SUCCESS


cdef inline bint has_part(const Request* request, Role role, const Part* part) noexcept nogil:
    return part.kept if role == STATISTIC else request.axes[<int>role] >> part.axis & 1


cdef inline DType wider(DType a, DType b) noexcept nogil:
    """Neither half type holds the other."""
    return a if a == b else max(a, b, FLOAT32)


cdef void begin(Request* request, int rank, const Py_ssize_t* shape) noexcept nogil

# Layer norm, RMS norm and MVN call over_axis once for each axis.
cdef void over_axis(Request* request, Py_ssize_t axis) noexcept nogil
cdef void over_batch(Request* request, Py_ssize_t channel_axis) noexcept nogil
cdef void over_instances(Request* request, Py_ssize_t channel_axis) noexcept nogil
cdef void over_groups(Request* request, Py_ssize_t channel_axis, Py_ssize_t groups) noexcept nogil

cdef void take_parameter(Request* request, Role role, bint per_sample) noexcept nogil
cdef void take_mask(Request* request, const Py_ssize_t* shape) noexcept nogil
cdef void take_eps(Request* request, double eps) noexcept nogil
cdef void take_activation(Request* request, int activation, double negative_slope) noexcept nogil
cdef void take_running(
    Request* request, bint has_mean, bint has_var, double momentum, bint unbiased
) noexcept nogil

# Writes the shape of an array of this role, and returns its rank. It needs no plan.
cdef int shape_of(const Request* request, Role role, Py_ssize_t* shape) noexcept nogil

# Notes an array's memory. False if it and an earlier one overlap so that a kernel would go wrong.
cdef bint claim(Request* request, Span span) noexcept nogil

# `strides` are x's, in any unit, or NULL for C order. The request must have no fault.
cdef void plan(Request* request, const Py_ssize_t* strides) noexcept nogil
cdef void frame_of(const Request* request, Role role, Frame* frame) noexcept nogil

# The axes, outermost first. With no strides, that is C's order.
cdef void find_memory_order(
    int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, int* order
) noexcept nogil
