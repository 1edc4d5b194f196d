"""Mean-variance normalization, as inference engines define it."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Literal, overload

from fastnorm import _core
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import (
    Array,
    ArrayLike,
    Axis,
    EpsMode,
    Kind,
    MvnOptions,
    Needs,
)
from fastnorm._results import Grads, Moments, Stats

if TYPE_CHECKING:
    from typing_extensions import Unpack


@overload
def mvn(
    x: Array[Kind], *, axis: Axis, return_stats: Literal[False] = ..., **options: Unpack[MvnOptions]
) -> Kind: ...
@overload
def mvn(
    x: Array[Kind], *, axis: Axis, return_stats: Literal[True], **options: Unpack[MvnOptions]
) -> tuple[Kind, Stats[Kind]]: ...
@overload
def mvn(
    x: ArrayLike, *, axis: Axis, return_stats: bool = ..., **options: Unpack[MvnOptions]
) -> Any: ...
@documented
def mvn(
    x: ArrayLike,
    *,
    axis: Axis,
    normalize_variance: bool = True,
    eps: float = 1e-9,
    eps_mode: EpsMode = "inside_sqrt",
    mask: ArrayLike = None,
    moments: Moments | None = None,
    out: ArrayLike = None,
    return_stats: bool = False,
) -> Any:
    """Subtract the mean over `axis`, and divide by the standard deviation with an `eps`.

    ``y = (x - mean) / sqrt(var + eps)``, with no weight or bias.

    Returns
    -------
    y : array
        The normalized values.
    stats : Stats
        Only with `return_stats`. Its fields have `x`'s shape without `axis`.

    Examples
    --------
    >>> fastnorm.mvn(np.array([1.0, 5.0]), axis=0, normalize_variance=False)
    array([-2.,  2.])
    """
    norm = _core.define(
        "mvn",
        x,
        axis=axis,
        normalize_variance=normalize_variance,
        eps=eps,
        eps_mode=eps_mode,
        mask=mask,
    )
    return norm.forward(moments=moments, out=out, return_stats=return_stats)


@documented
def mvn_backward(
    dy: ArrayLike,
    x: ArrayLike,
    stats: Stats[Kind],
    *,
    axis: Axis,
    normalize_variance: bool = True,
    eps: float = 1e-9,
    eps_mode: EpsMode = "inside_sqrt",
    mask: ArrayLike = None,
    needs: Needs = (True, True, True),
    out: ArrayLike = None,
) -> Grads[Kind]:
    """The gradients of `mvn`.

    Returns
    -------
    Grads
        `dx`. The other two are None.

    Examples
    --------
    >>> x = np.array([1.0, 2.0, 3.0])
    >>> y, stats = fastnorm.mvn(x, axis=0, return_stats=True)
    >>> fastnorm.mvn_backward([0.0, 1.0, 0.0], x, stats, axis=0).dx.round(3)
    array([-0.408,  0.816, -0.408])
    """
    norm = _core.define(
        "mvn",
        x,
        axis=axis,
        normalize_variance=normalize_variance,
        eps=eps,
        eps_mode=eps_mode,
        mask=mask,
    )
    return norm.backward(dy, stats, needs=needs, out=out)
