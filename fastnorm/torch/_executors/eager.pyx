"""The kernels, for ordinary tensors that only autograd is watching: one call each way.

Inside a model each layer finds the cache cold, and a Python function then costs microseconds.
"""

cimport cython

from fastnorm._arrays.views cimport view_of_tensor
from fastnorm.torch._executors cimport kernels
from fastnorm.torch._executors.kernels cimport ACTIVATION, FROZEN, KIND

from functools import partial

import torch

from fastnorm.torch import _context, _internals, _spec
from fastnorm.torch._executors import operator, second_order
from fastnorm.torch._recompute.recorder import recorder_of

cdef extern from *:
    "static _Thread_local int has_thread_count;"
    bint has_thread_count

# Each lookup of these would cost a few percent of a small call.
cdef object Tensor = torch.Tensor, Parameter = torch.nn.Parameter
cdef object is_grad_enabled = torch.is_grad_enabled, in_profiler = _internals.in_profiler
cdef object count_dispatch_modes = _internals.count_dispatch_modes
cdef object in_function_mode = _internals.in_function_mode, saved_hooks = _internals.saved_hooks
cdef object in_torch_func = _internals.in_torch_func, in_jit_trace = _internals.in_jit_trace
cdef dict forward_ad = vars(torch.autograd.forward_ad)
cdef str FORWARD_LEVEL = _internals.FORWARD_LEVEL


cpdef bint is_unwatched() except -1:
    """Whether no tracer, transform or mode has to see the call."""
    global has_thread_count
    if not has_thread_count:  # torch gives a new thread its count when it is first asked for it.
        has_thread_count = torch.get_num_threads()
    return not (
        count_dispatch_modes() or in_torch_func() or in_jit_trace()
        or forward_ad[FORWARD_LEVEL] >= 0 or (in_function_mode() and _context.has_foreign_mode())
    )


cdef inline bint is_plain(tensor) noexcept:
    return type(tensor) is Tensor or type(tensor) is Parameter or tensor is None


cdef inline bint requires_grad(tensor) except -1:
    return tensor is not None and tensor.requires_grad


def accepts(x, weight, bias):
    return (
        is_plain(weight) and is_plain(bias) and (is_plain(x) or _context.is_inert(x))
        and is_unwatched() and (x.is_cpu or x.is_cuda) and x.layout is torch.strided
        and not x.is_nested
    )


def execute(spec, x, weight, bias, mask, running, residual=None):
    """With a residual, y is a pair: the norm of the total, and the total."""
    if in_function_mode():
        with _internals.outside_torch_function():
            return execute(spec, x, weight, bias, mask, running, residual)
    if not is_plain(x):
        x = x.as_subclass(Tensor)
    if not x.is_contiguous():
        x = _spec.in_torch_layout(x)
    cdef EagerCall call = EagerCall.__new__(EagerCall)
    call.spec, call.x, call.weight, call.bias, call.mask = spec, x, weight, bias, mask
    cdef bint records = is_grad_enabled() and (
        x.requires_grad or requires_grad(weight) or requires_grad(bias) or requires_grad(residual)
    )
    if running is None or spec[<int>KIND] == "batch_norm":
        call.running = running
        return call.run(x, weight, bias, residual, records), None
    y = call.run(x, weight, bias, None, True) if records else call.compute(None, True)
    stats = _spec.as_tensors(call.stats, x)
    return y, (stats.mean, stats.rstd, _spec.count_values(spec, x, mask))


@cython.final
@cython.no_gc
cdef class EagerCall:
    """The arguments of one forward pass."""

    cdef compute(self, residual, bint return_stats):
        self.moments = kernels.shared_moments(self.spec, self.x, self.mask)
        results = kernels.forward(
            self.spec, self.x, self.weight, self.bias, self.mask, self.running, return_stats,
            self.moments, residual,
        )
        if not return_stats:
            return results
        self.stats = (<tuple>results)[1 + (residual is not None)]
        return (<tuple>results)[0] if residual is None else (<tuple>results)[:2]

    cdef run(self, x, weight, bias, residual, bint records):
        if records:
            hooks = saved_hooks(True)
            recorder = None if hooks is None or residual is not None else recorder_of(hooks[0])
            if recorder is None:
                return apply(x, weight, bias, residual, self)
            y, saved = recorder.saving(apply, x, weight, bias, None, self)
            recorder.remember(y, saved, repeat(self, weight, bias), x, self.mask)
            return y
        if not in_profiler():
            return self.compute(residual, False)
        with torch.profiler.record_function(f"fastnorm::{self.spec.kind}"):
            return self.compute(residual, False)


cdef repeat(EagerCall call, weight, bias):
    """A function of x and the mask that gives y again, with no collective and no update.

    Before backward, FSDP may free the parameters, and another call move the statistics.
    """
    given = None
    if call.spec.frozen:
        mean, var, _ = call.running
        given = copy_of(getattr(mean, "obj", mean)), copy_of(getattr(var, "obj", var)), 0.0
    return partial(again, call.spec, copy_of(weight), copy_of(bias), given, call.moments)


cdef copy_of(tensor):
    return None if tensor is None else tensor.detach().clone()


def again(spec, weight, bias, given, moments, x, mask=None):
    return kernels.forward(spec, x, weight, bias, mask, given, False, moments)


def forward(ctx, x, weight, bias, residual, EagerCall call):
    spec, results = call.spec, call.compute(residual, True)
    if residual is not None:
        x = results[1]
        ctx.set_materialize_grads(False)
    elif (<tuple>spec)[<int>FROZEN] and _spec.is_linear(spec, weight, bias, call.mask):
        x = None
    # As `operator.py` saves them: checkpointing may run forward by one and again by the other.
    if (<tuple>spec)[<int>ACTIVATION] is None:
        ctx.to_save, ctx.state = (x, weight, None, call.mask), (spec, call.stats, bias)
    else:
        ctx.to_save, ctx.state = (x, weight, bias, call.mask), (spec, call.stats, None)
    return results


def backward(ctx, dy, dtotal=None):
    if dy is None:
        return dtotal, None, None, dtotal, None
    x, weight, bias, mask = ctx.saved_tensors
    spec, stats, unsaved_bias = ctx.state
    bias = unsaved_bias if bias is None else bias
    of_x, of_weight, of_bias, of_residual, _ = ctx.needs_input_grad
    needs = (of_x or of_residual, of_weight, of_bias)
    # None, for a gradient that is batched, of a subclass, or zeros with no memory behind them.
    plain_dy = view_of_tensor(dy) if is_unwatched() else None
    if plain_dy is None or (dtotal is not None and view_of_tensor(dtotal) is None):
        grads = operator.gradients(spec, dy, x, weight, bias, mask, stats, needs)
    elif is_grad_enabled():
        grads = second_order.gradients(spec, dy, x, weight, bias, mask, stats, needs)
    else:
        x = _spec.in_torch_layout(dy) if x is None else x  # Its values then have no effect.
        grads = kernels.backward(spec, plain_dy, x, weight, bias, mask, stats, needs, dtotal)
        dtotal = None
    dx, dweight, dbias = grads
    if dx is not None and dtotal is not None:
        dx = dx + dtotal
    return dx, dweight, dbias, dx if of_residual else None, None


cdef object apply = _internals.bare_function("FastNorm", forward, backward)
