"""The Python entry: reads a call's arguments into a request, words its faults, and runs it."""

cimport cython
from cpython.object cimport PyObject_GenericSetAttr
from libc.stdint cimport int64_t, uint8_t

from fastnorm._call cimport (
    BOOL, FLOAT32, FLOAT64, IDENTITY, INT8, INT16, INT64, UINT8, UINT16, UNSCALED, Buffer,
    Call, DType, Scaling,
)
from fastnorm._core cimport request as steps
from fastnorm._core.request cimport BIAS, FULL, MASK, STATISTIC, WEIGHT, Request, Role, wider
from fastnorm._cpu cimport driver
from fastnorm._elementwise cimport Calibration
from fastnorm._gpu cimport backend as gpu

from fastnorm._arrays import Arithmetic
from fastnorm._containers.fields import mask_in_order
from fastnorm._results import Grads, GradSums, Moments, Stats

include "options.pxi"
include "binding.pxi"
include "dispatch.pxi"
include "definition.pxi"
include "overwriting.pxi"
include "rescaling.pxi"
include "series.pxi"


@cython.final
@cython.no_gc
cdef class Norm(Definition):
    """A defined norm, ready for one of its passes."""

    def forward(
        self, *, out=None, return_stats=False, moments=None, running_mean=None, running_var=None,
        training=False, momentum=0.1, unbiased=True, any_momentum=False, residual=None,
        total_out=None, double ddof=0, bint skips_nan=False, dtype=None, bint private=False,
    ):
        """y, then the total if there is a residual, then the Stats if they are wanted.

        `private` Stats are for the caller's own backward call: unchecked, and on the CPU NumPy's.
        """
        cdef Call* call = &self.request.call
        cdef DType y_type = self.x.element.float_type if dtype is None else dtype
        cdef bint wants_stats = flag(return_stats, "return_stats")
        cdef bint updates = flag(training, "training")
        cdef double rate = real(momentum, "momentum")
        steps.take_running(
            &self.request, running_mean is not None, running_var is not None,
            0 if any_momentum else rate, flag(unbiased, "unbiased"),
        )
        self.check(momentum)
        call.momentum, call.ddof, call.skips_nan = rate, ddof, skips_nan
        self.start(reads_integers=residual is None)

        if moments is not None:
            expect(moments, "moments", Moments)
            call.given_mean = self.read_floats(moments.mean, "moments.mean", STATISTIC)
            call.given_var = self.read_floats(moments.var, "moments.var", STATISTIC)
            call.given_count = self.read_counts(moments.count, "moments.count")
        if residual is not None:
            call.residual = self.read_floats(residual, "residual", FULL)
        if running_mean is not None:
            self.bind_running(running_mean, running_var, updates)

        results = y = self.output(out, "out", y_type, &call.y)
        if residual is not None:
            y_type = wider(call.x.dtype, call.residual.dtype)
            results = y, self.output(total_out, "total_out", y_type, &call.total)
        if wants_stats:
            stats = self.create_stats(private)
            results = (y, stats) if residual is None else (*results, stats)
        cdef bint in_place = (
            wants_stats and not private and out is not None and residual is None
            and overwrites(self.targets[len(self.targets) - 1][1], self.x)
        )
        before = sample_of(self.x) if in_place else None
        self.run(driver.forward, gpu.forward)
        if in_place:
            note_overwriting(stats, self.x, before)
        return results

    def moments(self, *, bint skips_nan=False):
        """The first half of a forward pass."""
        cdef Call* call = &self.request.call
        call.skips_nan = skips_nan
        self.start(reads_integers=True)
        result = Moments(
            self.create_statistic(INT64, <void**>&call.count),
            self.create_statistic(FLOAT64, <void**>&call.mean),
            self.create_statistic(FLOAT64, <void**>&call.var),
        )
        self.run(driver.forward, gpu.forward)
        return result

    def backward(self, dy, stats, *, needs=(True, True, True), out=None, dtotal=None, sums=None):
        """`dtotal` is added to dx."""
        cdef Call* call = &self.request.call
        needs_dx, needs_dweight, needs_dbias = three_flags(needs)
        if out is not None and not needs_dx:
            raise ValueError("out is given to receive dx, but needs[0] is False")
        self.start_backward(dy, stats, ())
        if dtotal is not None:
            call.dtotal = self.read_floats(dtotal, "dtotal", FULL)
        if sums is not None:
            expect(sums, "sums", GradSums)
            call.given_dy = self.read_doubles(sums.dy, "sums.dy")
            call.given_dy_xhat = self.read_doubles(sums.dy_xhat, "sums.dy_xhat")
            call.given_count = self.read_counts(sums.count, "sums.count")

        dx = dweight = dbias = None
        if needs_dx:
            dx = self.output(out, "out", call.x.dtype, &call.dx)
        if needs_dweight and self.weight is not None:
            dweight = self.create_gradient(WEIGHT, self.weight, &call.dweight)
        if needs_dbias and self.bias is not None:
            dbias = self.create_gradient(BIAS, self.bias, &call.dbias)
        self.run(driver.backward, gpu.backward)
        return new_tuple(Grads, (dx, dweight, dbias))

    def grad_sums(self, dy, stats):
        """The first half of batch norm's backward pass."""
        cdef Call* call = &self.request.call
        steps.take_parameter(&self.request, WEIGHT, False)
        steps.take_parameter(&self.request, BIAS, False)
        # The parameters reach these sums only through an activation.
        self.start_backward(dy, stats, ("weight", "bias") if call.activation == IDENTITY else ())
        result = GradSums(
            self.create_statistic(INT64, <void**>&call.count),
            self.create(BIAS, FLOAT64, &call.dbias),
            self.create(WEIGHT, FLOAT64, &call.dweight),
        )
        self.run(driver.backward, gpu.backward)
        return result

    def requantize(self, mean, var, ends, float out_range):
        """int8 or uint8 to int8. Each of x's two `ends` is a float, or one aligned float32."""
        cdef Call* call = &self.request.call
        cdef Calibration calibration
        cdef View array
        cdef bint done = True
        self.plan()
        call.x = self.read(self.x, FULL, UINT8 if self.x.element.dtype == UINT8 else INT8)
        calibration.gamma = self.read_singles(self.weight, "gamma")
        calibration.beta = self.read_singles(self.bias, "beta")
        calibration.mean = self.read_singles(mean, "moving_mean")
        calibration.var = self.read_singles(var, "moving_var")
        calibration.in_range, calibration.out_range, calibration.eps = 0, out_range, call.eps
        calibration.channels = self.weight.sizes[0]
        for i, end in enumerate(ends):
            calibration.ends[i] = NULL
            if type(end) is float:
                calibration.in_range = max(calibration.in_range, abs(<float>end))
            else:
                array = view(end, "an end")
                calibration.ends[i] = <float*>array.pointer
        y = self.create(FULL, INT8, &call.y)
        if self.x.device != HOST:
            gpu.requantize(call, &calibration, self.x)
        else:
            with nogil:
                done = driver.requantize(call, &calibration)
        require_memory(done)
        self.deliver()
        return y

    cdef plan(self):
        assert self.request.call.x.data == NULL, "a Norm serves one pass"
        steps.plan(&self.request, self.x.steps)

    cdef start(self, bint reads_integers):
        """Plan, and bind the arrays that define the norm."""
        cdef Call* call = &self.request.call
        cdef DType dtype = self.x.element.dtype
        cdef bint is_read = self.x.device == HOST or dtype in (UINT8, INT16, UINT16)
        if not (reads_integers and is_read):
            dtype = self.x.element.float_type
        self.plan()
        call.x = self.read(self.x, FULL, dtype)
        if self.weight is not None:
            call.weight = self.read(self.weight, WEIGHT, self.weight.element.float_type, True)
        if self.bias is not None:
            call.bias = self.read(self.bias, BIAS, self.bias.element.float_type, True)
        if self.mask is not None:
            call.mask = <uint8_t*>self.read(self.mask, MASK, BOOL).data

    cdef start_backward(self, dy, stats, tuple immaterial):
        cdef Call* call = &self.request.call
        expect(stats, "stats", Stats, " that the forward call returns with return_stats=True")
        then = stats._origin
        if then is not None and then != (now := self.origin()):
            for (name, earlier), (_, value) in zip(then, now):
                if earlier != value and name not in immaterial:
                    raise ValueError(
                        f"{name} is {value!r} here, but was {earlier!r} in the forward call that "
                        "made stats: the gradient would be wrong"
                    )
        if type(then) is Overwriting:
            refuse_overwritten(then, self.x)
        if not call.centred and stats.mean is not None:
            raise ValueError("stats.mean is given, but must be None for RMS norm")
        self.start(reads_integers=False)
        call.dy = self.read_floats(dy, "dy", FULL)
        if call.centred:
            call.mean = self.read_doubles(stats.mean, "stats.mean")
        call.rstd = self.read_doubles(stats.rstd, "stats.rstd")
        call.frozen = flag(stats.frozen, "stats.frozen")

    cdef bind_running(self, given_mean, given_var, bint updates):
        cdef Call* call = &self.request.call
        cdef View mean, var
        if updates:
            mean = self.target(given_mean, "running_mean", STATISTIC, -1)
            var = self.target(given_var, "running_var", STATISTIC, -1)
            call.running_mean = self.write(mean, STATISTIC, True)
            call.running_var = self.write(var, STATISTIC, True)
            return
        mean = self.input(given_mean, "running_mean", STATISTIC)
        var = self.input(given_var, "running_var", STATISTIC)
        if call.given_var.data == NULL:
            call.given_mean = self.read(mean, STATISTIC, mean.element.float_type, True)
            call.given_var = self.read(var, STATISTIC, var.element.float_type, True)

    cdef Buffer read_floats(self, obj, str name, Role role) except *:
        cdef View array = self.input(obj, name, role)
        return self.read(array, role, array.element.float_type)

    cdef double* read_doubles(self, obj, str name) except NULL:
        return <double*>self.read(self.input(obj, name, STATISTIC), STATISTIC, FLOAT64).data

    cdef float* read_singles(self, obj, str name) except NULL:
        return <float*>self.read(self.input(obj, name, STATISTIC), STATISTIC, FLOAT32).data

    cdef Buffer read_counts(self, obj, str name) except *:
        obj = self.in_order_of_x(obj, name, STATISTIC)
        obj = Arithmetic(self.x, "x").counts(obj, name, self.shape(STATISTIC))
        cdef View counts = self.input(obj, name, STATISTIC)
        return self.read(counts, STATISTIC, counts.element.dtype)

    cdef create_gradient(self, Role role, View parameter, Buffer* buffer):
        """torch allocates twice as quickly from an example."""
        like = parameter if parameter.library is self.x.library else None
        return self.create(role, parameter.element.float_type, buffer, like)

    cdef create_statistic(self, DType dtype, void** field, View like=None):
        cdef Buffer buffer
        result = self.create(STATISTIC, dtype, &buffer, like)
        field[0] = buffer.data
        return result

    cdef create_stats(self, bint private):
        """The dataclass's own constructor would take as long as a small kernel."""
        cdef Call* call = &self.request.call
        stats = new_object(Stats)
        like = any_ndarray if private and self.x.device == HOST else None
        mean = self.create_statistic(FLOAT64, <void**>&call.mean, like) if call.centred else None
        rstd = self.create_statistic(FLOAT64, <void**>&call.rstd, like)
        PyObject_GenericSetAttr(stats, "mean", mean)
        PyObject_GenericSetAttr(stats, "rstd", rstd)
        PyObject_GenericSetAttr(stats, "frozen", call.given_var.data != NULL)
        PyObject_GenericSetAttr(stats, "_origin", None if private else self.origin())
        return stats

    cdef run(self, OnCpu on_cpu, OnGpu on_gpu):
        dispatch(&self.request.call, self.x, on_cpu, on_gpu)
        self.deliver()


cdef View any_ndarray = view([], "an example")
cdef object new_object = object.__new__, new_tuple = tuple.__new__


cdef expect(value, str name, kind, str source=""):
    if not isinstance(value, kind):
        wanted = f"{'the' if source else 'a'} fastnorm.{kind.__name__}{source}"
        raise TypeError(f"{name} is a {type(value).__name__}, but must be {wanted}")


def define(
    str operator, x, weight=None, bias=None, *, axis=-1, channel_axis=1, num_groups=None,
    mask=None, activation=None, negative_slope=0.01, eps=0.0, normalize_variance=True,
    eps_mode="inside_sqrt",
):
    """The norm called `operator`, of x. It ignores the options that it does not have."""
    cdef Norm norm = Norm.__new__(Norm)
    cdef Request* request = &norm.request
    norm.operator_name, norm.operator, norm.x = operator, OPERATORS[operator], view(x, "x")
    steps.begin(request, norm.x.rank, norm.x.sizes)
    norm.check(norm.x)
    if norm.operator >= LAYER_NORM:
        norm.over_axes(axis)
    else:
        norm.over_channels(channel_axis, num_groups)
    request.call.centred = norm.operator != RMS_NORM
    steps.take_eps(request, real(eps, "eps"))
    norm.check(eps)
    if norm.operator == MVN:
        request.call.scaling = <Scaling>choice(eps_mode, "eps_mode", EPS_MODES)
        norm.eps_mode = eps_mode
        if not flag(normalize_variance, "normalize_variance"):
            request.call.scaling = UNSCALED
    norm.activation = activation
    steps.take_activation(
        request, choice(activation, "activation", ACTIVATIONS),
        real(negative_slope, "negative_slope"),
    )
    norm.check(negative_slope)
    if x is not norm.x.obj and x is not norm.x:
        norm.container = x
    if weight is not None:
        norm.weight = norm.take_parameter(weight, "weight", WEIGHT)
    if bias is not None:
        norm.bias = norm.take_parameter(bias, "bias", BIAS)
    if mask is not None:
        norm.take_mask(mask if norm.container is None else mask_in_order(x, mask))
    return norm
