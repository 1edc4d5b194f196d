"""Statistics in pieces: measure tiles, shards or streams, then merge."""

from __future__ import annotations

from collections.abc import Iterable

from fastnorm import _core
from fastnorm._arrays import Arithmetic, Library
from fastnorm._codes import DType
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import ArrayLike, Axis
from fastnorm._results import Moments


@documented
def moments(x: ArrayLike, *, axis: Axis = None, mask: ArrayLike = None) -> Moments:
    """The count, mean and biased variance over `axis`, in one pass and in float64.

    Returns
    -------
    Moments
        Its fields have `x`'s shape without `axis`.

    Examples
    --------
    >>> fastnorm.moments(np.array([[1, 10], [3, 50]]), axis=0)
    Moments(count=array([2, 2]), mean=array([ 2., 30.]), var=array([  1., 400.]))
    """
    return _core.define("mvn", x, axis=axis, mask=mask).moments()


@documented
def group_moments(
    x: ArrayLike, num_groups: int, *, channel_axis: int = 1, mask: ArrayLike = None
) -> Moments:
    """The moments that `group_norm` would use.

    Returns
    -------
    Moments
        Its fields have shape (N, num_groups).

    Examples
    --------
    >>> fastnorm.group_moments(np.array([[1.0, 3.0, 50.0, 10.0]]), 2).mean
    array([[ 2., 30.]])
    """
    norm = _core.define(
        "group_norm", x, channel_axis=channel_axis, num_groups=num_groups, mask=mask
    )
    return norm.moments()


def merge_moments(parts: Iterable[Moments]) -> Moments:
    """The moments of all the parts' values together.

    Parameters
    ----------
    parts : iterable of Moments
        One or more, of one shape. They may have any counts, 0 included.

    Returns
    -------
    Moments
        In the library and on the device of the first part.

    Examples
    --------
    >>> fastnorm.merge_moments(fastnorm.moments(part) for part in ([1.0], [], [2.0, 6.0])).mean
    array(3.)
    """
    if not isinstance(parts, Iterable):
        raise TypeError(f"parts is a {type(parts).__name__}, but must be an iterable of Moments")
    given = list(parts)
    if not given:
        raise ValueError("parts is empty, but must hold a Moments to give the result its shape")
    for index, part in enumerate(given):
        if not isinstance(part, Moments):
            raise TypeError(f"parts[{index}] is a {type(part).__name__}, but must be a Moments")
    op = Arithmetic(given[0].mean, "parts[0].mean")

    def merge(start: int, stop: int) -> Moments:
        """By halves, so that the error grows only with the depth."""
        if stop - start == 1:
            return _tidied(op, given[start], f"parts[{start}]")
        middle = (start + stop) // 2
        return _merged(op.library, merge(start, middle), merge(middle, stop))

    with op.active():
        return merge(0, len(given))


def _tidied(op: Arithmetic, part: Moments, name: str) -> Moments:
    """In int64 and float64, and 0 where nothing was counted."""
    where, shape = op.library.xp.where, op.x.shape
    mean = op.small(part.mean, f"{name}.mean", shape)
    var = op.small(part.var, f"{name}.var", shape)
    count = op.counts(part.count, f"{name}.count", shape)
    counted = count > 0
    return Moments(*[where(counted, field, 0) for field in (count, mean, var)])


def _merged(library: Library, a: Moments, b: Moments) -> Moments:
    count = library.cast(a.count + b.count, DType.INT64)
    divisor = library.cast(count + (count == 0), DType.FLOAT64)
    a_share, b_share = a.count / divisor, b.count / divisor
    gap = b.mean - a.mean
    mean = a.mean + gap * b_share
    var = a.var * a_share + b.var * b_share + (gap * a_share) * (gap * b_share)
    return Moments(count, library.cast(mean, DType.FLOAT64), library.cast(var, DType.FLOAT64))
