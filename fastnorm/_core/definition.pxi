# What all passes of a norm share: its axes, parameters and mask, and the words for their faults.
# A fault of the axes or the mask is raised by _checks.py, which also serves what has no view yet.
# From the includer: options.pxi and binding.pxi.

cimport cython

from fastnorm._arrays.views cimport View, as_tuple
from fastnorm._call cimport FLOAT64, LEAKY_RELU, UNSCALED, Call
from fastnorm._core cimport request as steps
from fastnorm._core.request cimport MAX_RANK, Role, shape_of

from fastnorm import _checks
from fastnorm._core import staging

cdef enum Operator:
    BATCH_NORM, INSTANCE_NORM, GROUP_NORM, LAYER_NORM, RMS_NORM, MVN

cdef dict OPERATORS = dict(
    batch_norm=BATCH_NORM, instance_norm=INSTANCE_NORM, group_norm=GROUP_NORM,
    layer_norm=LAYER_NORM, rms_norm=RMS_NORM, mvn=MVN,
)


@cython.no_gc
cdef class Definition(Binding):
    cdef str operator_name
    cdef Operator operator
    cdef object activation, eps_mode
    cdef View weight, bias, mask
    cdef bint has_samples  # instance and group norm, whose parameters may vary along axis 0

    cdef tuple shape(self, Role role):
        cdef Py_ssize_t shape[MAX_RANK]
        return as_tuple(shape_of(&self.request, role, shape), shape)

    cdef int check(self, value) except -1:
        """Raise the request's fault, if it has one. `value` is the argument just taken."""
        if self.request.status != steps.SUCCESS:
            raise ValueError(self.fault(value))
        return 0

    cdef str fault(self, value):
        cdef int status = self.request.status
        if status == steps.BAD_SHAPE:
            return f"x has shape {value.shape}, which is more than any memory holds"
        if status == steps.BAD_NUM_GROUPS:
            channels = self.x.sizes[self.request.channel_axis]
            return f"num_groups is {value}, but must be a positive divisor of {channels} channels"
        if status == steps.BAD_EPS:
            return f"eps is {value!r}, but must be finite and at least 0"
        if status == steps.BAD_ACTIVATION:
            return f"negative_slope is {value!r}, but must be finite"
        if status == steps.BAD_MOMENTUM:
            return f"momentum is {value!r}, but must be from 0 to 1"
        return "only one of running_mean and running_var is given: give both or neither"

    def refuse_channel_axis(self, axis):
        if self.has_samples and self.x.rank < 2:
            needs = "needs a batch and a channel axis"
            raise ValueError(f"x has shape {self.x.shape}, but {self.operator_name} {needs}")
        _checks.axis(axis, "channel_axis", self.x.rank)
        raise ValueError(f"channel_axis is {axis}, but axis 0 is {self.operator_name}'s batch")

    cdef over_axes(self, axes):
        """None means all."""
        if type(axes) is int:
            return self.over_axis(axes, axes)
        if axes is None:
            axes = range(self.x.rank)
        for axis in axes if type(axes) is tuple or _checks.is_sequence(axes) else [axes]:
            self.over_axis(axis, axes)

    cdef over_axis(self, axis, axes):
        steps.over_axis(&self.request, integer(axis, "axis"))
        if self.request.status != steps.SUCCESS:
            _checks.axes(axes, "axis", self.x.rank)

    cdef over_channels(self, channel_axis, num_groups):
        cdef Py_ssize_t axis = integer(channel_axis, "channel_axis")
        self.has_samples = self.operator != BATCH_NORM
        if self.operator == GROUP_NORM:
            steps.over_groups(&self.request, axis, integer(num_groups, "num_groups"))
        elif self.has_samples:
            steps.over_instances(&self.request, axis)
        else:
            steps.over_batch(&self.request, axis)
        if self.request.status == steps.BAD_AXIS:
            self.refuse_channel_axis(channel_axis)
        self.check(num_groups)

    cdef View take_parameter(self, obj, str name, Role role):
        cdef Py_ssize_t shape[MAX_RANK]
        cdef View array = self.take(obj, name, 0, NULL)
        steps.take_parameter(&self.request, role, self.has_samples and array.rank == 2)
        if self.container is not None:
            array = self.take(self.in_order_of_x(obj, name, role), name, 0, NULL)
        if array.has_shape(shape_of(&self.request, role, shape), shape):
            return array
        shapes = []
        for per_sample in range(1 + self.has_samples):
            steps.take_parameter(&self.request, role, per_sample)
            shapes.append(self.shape(role))
        return self.accept(array, name, *shapes)  # It refuses the array, and lists these.

    cdef take_mask(self, obj):
        cdef View mask = self.take(obj, "mask", 0, NULL)
        cdef int axis
        cdef bint fits = mask.rank == self.x.rank and mask.element.dtype > FLOAT64
        if fits:
            steps.take_mask(&self.request, mask.sizes)
        if not fits or self.request.status != steps.SUCCESS:
            _checks.mask(mask.spelling, mask.shape, self.x.shape)
        for axis in range(mask.rank):
            if mask.sizes[axis] > 1 and mask.steps[axis] == 0:
                return self.take_mask(staging.without_broadcast(mask))
        self.mask = mask

    cdef tuple origin(self):
        """What a backward call must repeat, as (name, value) pairs. Pickled Stats hold these."""
        cdef const Call* call = &self.request.call
        cdef int axis
        cdef list pairs = [("operator", self.operator_name)]
        if self.operator < LAYER_NORM:
            pairs.append(("channel_axis", self.request.channel_axis))
        else:
            axes = [axis for axis in range(self.x.rank) if self.request.parameter_axes >> axis & 1]
            pairs.append(("axis", tuple(axes)))
        if self.request.groups:
            pairs.append(("num_groups", self.request.groups))
        if self.operator == MVN:
            pairs.append(("normalize_variance", call.scaling != UNSCALED))
            pairs += ("eps_mode", self.eps_mode), ("eps", call.eps)
        pairs += (
            ("activation", self.activation),
            ("negative_slope", call.negative_slope if call.activation == LEAKY_RELU else None),
            ("weight", "absent") if self.weight is None else ("weight", "given"),
            ("bias", "absent") if self.bias is None else ("bias", "given"),
            ("mask", "absent") if self.mask is None else ("mask", "given"),
        )
        return tuple(pairs)
