"""A `Spec` on the shared front end. Autograd does not see these calls.

Each tensor may also be given as its view.
"""

from fastnorm._core.norm import define as define_norm
from fastnorm.torch._executors import distributed


cdef object front_end = define_norm


cdef define(spec, x, weight, bias, mask):
    cdef tuple fields = <tuple>spec
    return front_end(
        fields[<int>KIND], x, weight, bias, axis=fields[<int>AXIS],
        num_groups=fields[<int>GROUPS], mask=mask, activation=fields[<int>ACTIVATION],
        negative_slope=fields[<int>NEGATIVE_SLOPE], eps=fields[<int>EPS],
        normalize_variance=fields[<int>NORMALIZE_VARIANCE], eps_mode=fields[<int>EPS_MODE],
    )


cpdef shared_moments(spec, x, mask):
    """The moments of all ranks' values together, if the norm has a process group."""
    group = (<tuple>spec)[<int>PROCESS_GROUP]
    if group is None:
        return None
    return distributed.merge(define(spec, x, None, None, mask).moments(), group)


cpdef forward(
    spec, x, weight, bias, mask=None, running=None, bint return_stats=False, moments=None,
    residual=None,
):
    """y, then the total if there is a residual, then the Stats if they are wanted.

    Only batch norm takes `running`. On the CPU the Stats hold NumPy arrays, which are quicker made.
    """
    norm = define(spec, x, weight, bias, mask)
    if running is None:
        return norm.forward(
            return_stats=return_stats, moments=moments, residual=residual, private=True
        )
    mean, var, momentum = running
    return norm.forward(
        return_stats=return_stats, moments=moments, running_mean=mean, running_var=var,
        training=not (<tuple>spec)[<int>FROZEN], momentum=float(momentum), private=True,
    )


cpdef backward(spec, dy, x, weight, bias, mask, stats, needs, dtotal=None):
    """Across processes: dx as for the one big batch, and this rank's share of dweight and dbias."""
    norm, group = define(spec, x, weight, bias, mask), (<tuple>spec)[<int>PROCESS_GROUP]
    if group is None:
        return norm.backward(dy, stats, needs=needs, dtotal=dtotal)
    own = define(spec, x, weight, bias, mask).grad_sums(dy, stats)
    # Even if this rank wants no dx: another may, and would wait for ever.
    sums = distributed.add_up(own, group)
    # Autograd rounds the sums to their parameters' types.
    return (
        norm.backward(dy, stats, needs=(needs[0], False, False), sums=sums).dx,
        own.dy_xhat if needs[1] else None,
        own.dy if needs[2] else None,
    )
