"""Checks and plans a call, with no Python object and no allocation. request.pxd lists the steps."""

from cpython.pyport cimport PY_SSIZE_T_MAX
from libc.math cimport isfinite
from libc.string cimport memset

from fastnorm._call cimport GELU_TANH, IDENTITY, Activation, Call

include "geometry.pxi"

cdef Py_ssize_t MOST_VALUES = PY_SSIZE_T_MAX // 64  # so that no size in bytes overflows


cdef inline AxisSet only(int axis) noexcept nogil:
    return <AxisSet>1 << axis


cdef void begin(Request* request, int rank, const Py_ssize_t* shape) noexcept nogil:
    # An empty x still has statistics and weights, so a size of 0 does not excuse the others.
    cdef Py_ssize_t room = MOST_VALUES
    cdef int i
    memset(&request.call, 0, sizeof(Call))
    memset(request.axes, 0, sizeof(request.axes))
    request.call.centred = True
    request.status = SUCCESS
    request.rank = request.span_count = request.channel_axis = 0
    request.groups = request.parameter_axes = 0
    if not require(request, 0 <= rank <= MAX_RANK, BAD_SHAPE):
        return
    for i in range(rank):
        if not require(request, 0 <= shape[i] <= room, BAD_SHAPE):
            return
        room //= max(shape[i], 1)
        request.shape[i] = shape[i]
        request.axes[<int>FULL] |= only(i)
    request.axes[<int>STATISTIC] = request.axes[<int>FULL]
    request.rank = rank


cdef int find_axis(Request* request, Py_ssize_t axis) noexcept nogil:
    if not require(request, -request.rank <= axis < request.rank, BAD_AXIS):
        return 0
    return axis if axis >= 0 else axis + request.rank


cdef void over_axis(Request* request, Py_ssize_t axis) noexcept nogil:
    cdef int found = find_axis(request, axis)
    if require(request, not request.parameter_axes & only(found), BAD_AXIS):
        request.parameter_axes |= only(found)
        request.axes[<int>STATISTIC] &= ~only(found)


cdef void over_batch(Request* request, Py_ssize_t channel_axis) noexcept nogil:
    request.channel_axis = find_axis(request, channel_axis)
    request.axes[<int>STATISTIC] = request.parameter_axes = only(request.channel_axis)


cdef void over_instances(Request* request, Py_ssize_t channel_axis) noexcept nogil:
    over_batch(request, channel_axis)
    require(request, request.channel_axis != 0, BAD_AXIS)
    request.axes[<int>STATISTIC] |= only(0)


cdef void over_groups(Request* request, Py_ssize_t channel_axis, Py_ssize_t groups) noexcept nogil:
    over_instances(request, channel_axis)
    if request.status != SUCCESS:
        return
    cdef Py_ssize_t channels = request.shape[request.channel_axis]
    cdef Py_ssize_t most = channels or MOST_VALUES // max(request.shape[0], 1)  # All divide 0.
    if require(request, 0 < groups <= most and channels % groups == 0, BAD_NUM_GROUPS):
        request.groups = groups


cdef void take_parameter(Request* request, Role role, bint per_sample) noexcept nogil:
    request.axes[<int>role] = request.parameter_axes | (only(0) if per_sample else 0)


cdef void take_mask(Request* request, const Py_ssize_t* shape) noexcept nogil:
    cdef int i
    request.axes[<int>MASK] = 0
    for i in range(request.rank):
        if shape[i] != 1 and require(request, shape[i] == request.shape[i], BAD_MASK_SHAPE):
            request.axes[<int>MASK] |= only(i)


cdef void take_eps(Request* request, double eps) noexcept nogil:
    require(request, eps >= 0 and isfinite(eps), BAD_EPS)
    request.call.eps = eps


cdef void take_activation(Request* request, int activation, double negative_slope) noexcept nogil:
    require(request, <int>IDENTITY <= activation <= <int>GELU_TANH, BAD_ACTIVATION)
    require(request, isfinite(negative_slope), BAD_ACTIVATION)
    request.call.activation = <Activation>activation
    request.call.negative_slope = negative_slope


cdef void take_running(
    Request* request, bint has_mean, bint has_var, double momentum, bint unbiased
) noexcept nogil:
    require(request, has_mean == has_var, BAD_RUNNING_STATISTICS)
    require(request, 0 <= momentum <= 1, BAD_MOMENTUM)
    request.call.momentum = momentum
    request.call.unbiased = unbiased != 0


cdef inline bint is_listed(const Request* request, Role role, int axis) noexcept nogil:
    """A mask has x's rank, with a size of 1 where it does not vary."""
    return role == MASK or request.axes[<int>role] & only(axis) != 0


cdef int shape_of(const Request* request, Role role, Py_ssize_t* shape) noexcept nogil:
    cdef int axis, rank = 0
    for axis in range(request.rank):
        if is_listed(request, role, axis):
            shape[rank] = request.shape[axis] if request.axes[<int>role] & only(axis) else 1
            if role == STATISTIC and request.groups and axis == request.channel_axis:
                shape[rank] = request.groups
            rank += 1
    return rank


cdef bint claim(Request* request, Span span) noexcept nogil:
    cdef int i
    for i in range(request.span_count):
        if not can_coexist(span, request.spans[i]):
            return False
    request.spans[request.span_count] = span
    request.span_count += 1
    return True


cdef inline bint can_coexist(Span a, Span b) noexcept nogil:
    if not (a.written or b.written) or a.stop <= b.start or b.stop <= a.start:
        return True
    return a.written != b.written and a.full_size and b.full_size and (
        a.start == b.start and a.dtype == b.dtype
    )


cdef void plan(Request* request, const Py_ssize_t* strides) noexcept nogil:
    cdef AxisSet kept = request.axes[<int>STATISTIC]
    cdef int i
    find_memory_order(request.rank, request.shape, strides, request.memory_order)
    request.part_count = 0
    for i in range(request.rank):
        add_parts(request, request.memory_order[i])
    request.reordered = not fit(request.parts, request.part_count, &request.call.loops)
    if not request.reordered:
        return
    # With all the kept axes first, the axes cannot alternate.
    request.part_count = 0
    for i in range(request.rank):
        if kept & only(i):
            add_parts(request, i)
    for i in range(request.rank):
        if not kept & only(request.memory_order[i]):
            add_parts(request, request.memory_order[i])
    fit(request.parts, request.part_count, &request.call.loops)


cdef void find_memory_order(
    int rank, const Py_ssize_t* shape, const Py_ssize_t* strides, int* order
) noexcept nogil:
    """A broadcast or an empty array has no order of its own, and takes C's."""
    cdef int axis, at
    for axis in range(rank):
        if strides and (shape[axis] == 0 or shape[axis] > 1 and not strides[axis]):
            strides = NULL
    for axis in range(rank):
        at = axis
        while strides and at > 0 and lies_outside(shape, strides, axis, order[at - 1]):
            order[at] = order[at - 1]
            at -= 1
        order[at] = axis


cdef inline bint lies_outside(
    const Py_ssize_t* shape, const Py_ssize_t* strides, int a, int b
) noexcept nogil:
    """Axes of size 1 take the places that their strides suggest: torch reads a layout from them."""
    cdef Py_ssize_t lead = max(strides[a], -strides[a]) - max(strides[b], -strides[b])
    return lead > 0 or (lead == 0 and shape[a] != 1 and shape[b] == 1)


cdef void add_parts(Request* request, int axis) noexcept nogil:
    cdef Part* part = &request.parts[request.part_count]
    part.size, part.axis = request.shape[axis], axis
    part.kept = request.axes[<int>STATISTIC] >> axis & 1
    part.weighted = (request.axes[<int>WEIGHT] | request.axes[<int>BIAS]) >> axis & 1
    part.masked = request.axes[<int>MASK] >> axis & 1
    request.part_count += 1
    if request.groups and axis == request.channel_axis:
        part[1] = part[0]
        part[0].size = request.groups
        part[1].size //= request.groups
        part[1].kept = False
        request.part_count += 1


cdef void frame_of(const Request* request, Role role, Frame* frame) noexcept nogil:
    cdef const Loops* loops = &request.call.loops
    cdef const Py_ssize_t* spanned = &loops.weight_stride[0]
    cdef Py_ssize_t by_axis[MAX_RANK]
    cdef Py_ssize_t step = 1
    cdef const Part* part
    cdef bint repeated
    cdef int i, rank = 0
    if role == MASK:
        spanned = &loops.mask_stride[0]
    frame.rank = shape_of(request, role, frame.shape)
    frame.repeats = False
    for i in reversed(range(request.part_count)):
        part = &request.parts[i]
        repeated = not has_part(request, role, part) and (
            role != STATISTIC and part.size != 1 and spanned[<int>part.level] != 0
        )
        frame.repeats |= repeated
        frame.steps[i] = step if repeated or has_part(request, role, part) else 0
        # The inner of an axis's two parts gives its stride, unless only the groups count.
        if role == STATISTIC or i + 1 == request.part_count or part[1].axis != part.axis:
            by_axis[part.axis] = step
        if frame.steps[i]:
            step *= max(part.size, 1)
    frame.size = step
    for i in range(request.rank):
        if is_listed(request, role, i):
            frame.strides[rank] = by_axis[i]
            rank += 1
