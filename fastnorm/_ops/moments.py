"""Statistics in pieces: measure tiles, shards or streams, then merge."""

from __future__ import annotations

from collections.abc import Iterable

from fastnorm import _core
from fastnorm._ops.docstrings import documented
from fastnorm._ops.types import ArrayLike
from fastnorm._results import Moments, merged, undefined_where_empty


@documented
def group_moments(
    x: ArrayLike, num_groups: int, *, channel_axis: int = 1, mask: ArrayLike = None
) -> Moments:
    """The moments that `group_norm` would use.

    Returns
    -------
    Moments
        Its fields have shape (N, num_groups). Where nothing was counted, the mean and variance
        are NaN.

    Examples
    --------
    >>> fastnorm.group_moments(np.array([[1.0, 3.0, 50.0, 10.0]]), 2).mean
    array([[ 2., 30.]])
    """
    norm = _core.define(
        "group_norm", x, channel_axis=channel_axis, num_groups=num_groups, mask=mask
    )
    return undefined_where_empty(norm.moments())


def merge_moments(parts: Iterable[Moments]) -> Moments:
    """The moments of all the parts' values together.

    Parameters
    ----------
    parts : iterable of Moments
        One or more, of one shape, or with the same labels in any order. They may have any counts,
        0 included. Those from ``moments(by=)`` may have different keys.

    Returns
    -------
    Moments
        In the library and on the device of the first part, and in the order of its labels.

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
    return merged(given)
