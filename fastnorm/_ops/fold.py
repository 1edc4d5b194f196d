"""Batch norm's inference as one scale and shift, to fold into the layer before it."""

from __future__ import annotations

from typing import Any

from fastnorm import _checks
from fastnorm._arrays import Arithmetic, view
from fastnorm._codes import DType
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import ArrayLike


@documented
def fold_batch_norm(
    running_mean: ArrayLike,
    running_var: ArrayLike,
    weight: ArrayLike = None,
    bias: ArrayLike = None,
    *,
    eps: float = 1e-5,
) -> tuple[Any, Any]:
    """The scale and shift with which inference gives ``x * scale + shift`` in each channel.

    Parameters
    ----------
    running_mean : array
        One mean for each channel. It decides the kind and device of the results.
    running_var : array
        One variance for each channel.

    Returns
    -------
    scale, shift : array
        float64 if any argument is, and float32 otherwise.

    Examples
    --------
    >>> fastnorm.fold_batch_norm([3.0], [4.0], eps=0)
    (array([0.5]), array([-1.5]))
    """
    eps = _checks.number(eps, "eps", low=0)
    op = Arithmetic(running_mean, "running_mean")
    shape = op.x.shape
    with op.active():
        mean = op.small(op.x, "running_mean", shape)
        scale = op.library.rstd(op.small(running_var, "running_var", shape), eps)
        if weight is not None:
            scale = scale * op.small(weight, "weight", shape)
        shift = (0 if bias is None else op.small(bias, "bias", shape)) - mean * scale
        given = [obj for obj in (op.x, running_var, weight, bias) if obj is not None]
        dtype = max(DType.FLOAT32, *[view(obj, "").float_type for obj in given])
        return op.library.cast(scale, dtype), op.library.cast(shift, dtype)
