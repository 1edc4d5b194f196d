"""The values that functions return beside arrays, and take back. Pickles name this module."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from fastnorm import _checks
from fastnorm._arrays import Arithmetic, Library, Shape
from fastnorm._arrays.deviations import deviations
from fastnorm._codes import DType

# Python 3.10 has neither a default for a type variable, nor a generic named tuple.
if TYPE_CHECKING:
    from typing_extensions import TypeVar

    Kind = TypeVar("Kind", default=Any)  # of array

    class Grads(NamedTuple, Generic[Kind]):
        """The result of a backward pass. An entry is None where it was not wanted."""

        dx: Kind | Any
        dweight: Kind | Any
        dbias: Kind | Any

else:
    from typing import TypeVar

    Kind = TypeVar("Kind")

    class Grads(NamedTuple):
        """The result of a backward pass, as a named tuple.

        Parameters
        ----------
        dx, dweight, dbias : array or None
            Each has the type of its input. It is None where the parameter was None, or where
            `needs` declined it.
        """

        dx: Any
        dweight: Any
        dbias: Any


@dataclass(frozen=True, slots=True, eq=False)
class Stats(Generic[Kind]):
    """What a forward pass normalized with: ``h = (x - mean) * rstd``. Backward needs it.

    One from a forward call remembers the operator, the options and which arrays were given, and a
    backward call that differs raises ValueError. One that you build skips that check.

    Parameters
    ----------
    mean : array or None
        float64 from a forward call, and None for RMS norm. Backward takes any float type.
    rstd : array
        The reciprocal of the divisor, likewise.
    frozen : bool
        The statistics did not come from `x`, so backward treats them as constants.
    """

    mean: Any
    rstd: Kind
    frozen: bool = False
    _origin: tuple[tuple[str, Any], ...] | None = field(default=None, init=False, repr=False)


@dataclass(frozen=True, slots=True, eq=False)
class Moments:
    """The moments of each statistic's values. Merge those of shards with ``+`` or ``sum()``.

    All three fields are 0 where nothing was counted.

    Parameters
    ----------
    count : array of int64
        In one that you build, a single whole number may stand for every count.
    mean, var : array of float64
        The variance is biased.
    """

    count: Any
    mean: Any
    var: Any

    def std(self, ddof: float = 0.0) -> Any:
        """The standard deviation, in float64. It is NaN where the variance overflowed.

        Parameters
        ----------
        ddof : float
            The variance divides by ``count - ddof``. The result is NaN unless that is positive.
        """
        ddof = _checks.number(ddof, "ddof", low=0)
        if (at_once := deviations(self.count, self.var, ddof)) is not None:
            return at_once
        op = Arithmetic(self.var, "var")
        library, shape = op.library, op.x.shape
        var, count = op.small(op.x, "var", shape), op.counts(self.count, "count", shape)
        with op.active():
            if ddof:
                count = library.cast(count, DType.FLOAT64)
                var = var * (count / (count - ddof))
            return library.xp.where(
                (count > ddof) & (var < math.inf), library.xp.sqrt(var), math.nan
            )

    @property
    def nbytes(self) -> int:
        """The memory that the three fields take."""
        return sum(getattr(each, "nbytes", 8) for each in (self.count, self.mean, self.var))

    def __add__(self, other: Moments | int) -> Moments:
        if isinstance(other, int) and other == 0:
            return self
        return merged([self, other]) if isinstance(other, Moments) else NotImplemented

    __radd__ = __add__


def merged(parts: Sequence[Moments]) -> Moments:
    op = Arithmetic(parts[0].mean, "parts[0].mean")

    def merge(start: int, stop: int) -> Moments:
        """By halves, so that the error grows only with the depth."""
        if stop - start == 1:
            return _tidied(op, parts[start], f"parts[{start}]")
        middle = (start + stop) // 2
        return _merged_pair(op.library, merge(start, middle), merge(middle, stop))

    with op.active():
        return merge(0, len(parts))


def _tidied(op: Arithmetic, part: Moments, name: str) -> Moments:
    """In int64 and float64, and 0 where nothing was counted."""
    where, shape = op.library.xp.where, op.x.shape
    mean = op.small(part.mean, f"{name}.mean", shape)
    var = op.small(part.var, f"{name}.var", shape)
    count = op.counts(part.count, f"{name}.count", shape)
    counted = count > 0
    return Moments(*[where(counted, field, 0) for field in (count, mean, var)])


def _merged_pair(library: Library, a: Moments, b: Moments) -> Moments:
    count = library.cast(a.count + b.count, DType.INT64)
    divisor = library.cast(count + (count == 0), DType.FLOAT64)
    a_share, b_share = a.count / divisor, b.count / divisor
    gap = b.mean - a.mean
    mean = a.mean + gap * b_share
    var = a.var * a_share + b.var * b_share + (gap * a_share) * (gap * b_share)
    return Moments(count, library.cast(mean, DType.FLOAT64), library.cast(var, DType.FLOAT64))


@dataclass(frozen=True, slots=True, eq=False)
class GradSums:
    """A shard's share of batch norm's backward pass. Add them up with ``+`` or ``sum()``.

    Parameters
    ----------
    count : array of int64
        Each channel's valid values, as in `Moments`.
    dy, dy_xhat : array of float64
        Each channel's sums of ``dy`` and of ``dy * (x - mean) * rstd``.
    """

    count: Any
    dy: Any
    dy_xhat: Any

    def __add__(self, other: GradSums | int) -> GradSums:
        if isinstance(other, int) and other == 0:
            return self
        if not isinstance(other, GradSums):
            return NotImplemented
        op = Arithmetic(self.dy, "dy")

        def add(name: str, read: Callable[[Any, str, Shape], Any]) -> Any:
            left = read(getattr(self, name), f"the left operand's {name}", op.x.shape)
            return left + read(getattr(other, name), f"the right operand's {name}", op.x.shape)

        with op.active():
            return GradSums(add("count", op.counts), add("dy", op.small), add("dy_xhat", op.small))

    __radd__ = __add__
