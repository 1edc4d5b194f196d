"""The values that functions return beside arrays, and take back. Pickles name this module."""

from __future__ import annotations

import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from fastnorm import _checks
from fastnorm._arrays import Arithmetic, Library, Shape
from fastnorm._codes import DType
from fastnorm._containers.fields import Compute, fieldwise

# A variance below the least normal float64 has underflowed. The least of all stands for one that
# would round to 0, since 0 means constant.
LEAST_NORMAL, LEAST_VARIANCE = sys.float_info.min, math.ulp(0.0)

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

    Where nothing was counted, the mean and variance are NaN, and a merge ignores them. The fields
    of a labelled input's moments are labelled too, and are merged by label.

    Parameters
    ----------
    count : array of int64, or of float64
        With weights it is their sum, in float64. In one that you build, a single number may stand
        for every count.
    mean, var : array of float64
        The variance is biased.
    """

    count: Any
    mean: Any
    var: Any

    def std(self, ddof: float = 0.0) -> Any:
        """The standard deviation, in float64, with the labels of the fields.

        It is NaN where the variance is too large or too small for a float64.

        Parameters
        ----------
        ddof : float
            The variance divides by ``count - ddof``. The result is NaN unless that is positive.
        """
        ddof = _checks.number(ddof, "ddof", low=0)
        fields = {"var": self.var, "count": self.count, "mean": self.mean}  # The mean has the unit.
        return self._fieldwise(lambda own: [_deviation(own[0], own[1], ddof)], fields, [True])[0]

    def _fieldwise(self, compute: Compute, fields: dict[str, Any], with_unit: list[bool]) -> Any:
        return fieldwise(compute, fields, with_unit)

    @property
    def nbytes(self) -> int:
        """The memory that the three fields take."""
        fields = self.count, self.mean, self.var
        return sum(getattr(f, "nbytes", 8 * math.prod(getattr(f, "shape", ()))) for f in fields)

    def __add__(self, other: Moments | int) -> Moments:
        if isinstance(other, int) and other == 0:
            return self
        return merged([self, other]) if isinstance(other, Moments) else NotImplemented

    __radd__ = __add__


@dataclass(frozen=True, slots=True, eq=False)
class KeyedMoments(Moments):
    """The `Moments` of each key, from ``moments(by=)``. A merge has the keys of all its parts.

    Parameters
    ----------
    count, mean, var : array
        As in `Moments`.
    by : int, str or tuple of str
        Where the fields have their keys: the axis of an array or of a pandas object, xarray's dim,
        or the key columns of a polars or Arrow table.
    """

    by: Any

    def _fieldwise(self, compute: Compute, fields: dict[str, Any], with_unit: list[bool]) -> Any:
        return fieldwise(compute, fields, with_unit, self.by)


def _deviation(var: Any, count: Any, ddof: float) -> Any:
    op = Arithmetic(var, "var")
    library, shape = op.library, op.x.shape
    var, count = op.small(op.x, "var", shape), op.counts(count, "count", shape)
    with op.active():
        is_known = (count > ddof) & ((var >= LEAST_NORMAL) | (var == 0)) & (var < math.inf)
        deviation = library.xp.sqrt(var)
        if ddof:
            count = library.cast(count, DType.FLOAT64)
            deviation = deviation * library.xp.sqrt(count / (count - ddof))
        return library.xp.where(is_known, deviation, math.nan)


def undefined_where_empty(found: Moments) -> Moments:
    """The back ends give zeros there."""
    op = Arithmetic(found.mean, "mean")
    with op.active():
        return _undefined_where_empty(op.library, found)


def _undefined_where_empty(library: Library, found: Moments) -> Moments:
    where, counted = library.xp.where, found.count > 0
    return Moments(found.count, *[where(counted, f, math.nan) for f in (found.mean, found.var)])


def merged(parts: Sequence[Moments]) -> Moments:
    """The one merge: every other hands its parts to this."""
    fields = {
        f"parts[{at}].{name}": getattr(part, name)
        for at, part in enumerate(parts)
        for name in ("mean", "var", "count")
    }
    places = [getattr(part, "by", None) for part in parts]
    if len({frozenset(by) if isinstance(by, tuple) else by for by in places}) > 1:
        raise ValueError(
            f"the parts have their keys in different places, or some have none: {set(places)}"
        )
    mean, var, count = parts[0]._fieldwise(_merged_fields, fields, [True, False, False])
    by = places[0]
    return Moments(count, mean, var) if by is None else KeyedMoments(count, mean, var, by)


def _merged_fields(fields: list[Any]) -> tuple[Any, Any, Any]:
    """Each part's mean, variance and count, one part after another."""
    op = Arithmetic(fields[0], "parts[0].mean")
    with op.active():
        whole = _undefined_where_empty(op.library, _merged_range(op, fields, 0, len(fields) // 3))
    return whole.mean, whole.var, whole.count


def _merged_range(op: Arithmetic, fields: list[Any], start: int, stop: int) -> Moments:
    """By halves, so that the error grows only with the depth."""
    if stop - start == 1:
        mean, var, count = fields[3 * start : 3 * stop]
        return _tidied(op, Moments(count, mean, var), f"parts[{start}]")
    middle = (start + stop) // 2
    halves = _merged_range(op, fields, start, middle), _merged_range(op, fields, middle, stop)
    return _merged_pair(op.library, *halves)


def _tidied(op: Arithmetic, part: Moments, name: str) -> Moments:
    """In float64 or int64, and 0 where nothing was counted."""
    where, shape = op.library.xp.where, op.x.shape
    mean = op.small(part.mean, f"{name}.mean", shape)
    var = op.small(part.var, f"{name}.var", shape)
    count = op.counts(part.count, f"{name}.count", shape)
    counted = count > 0
    return Moments(*[where(counted, field, 0) for field in (count, mean, var)])


def _merged_pair(library: Library, a: Moments, b: Moments) -> Moments:
    count = library.xp.asarray(a.count + b.count)
    divisor = library.cast(count + (count == 0), DType.FLOAT64)
    a_share, b_share = a.count / divisor, b.count / divisor
    gap = b.mean - a.mean
    mean = a.mean + gap * b_share + (gap - gap)  # NaN, not infinite, if the gap overflowed
    var = a.var * a_share + b.var * b_share + (gap * a_share) * (gap * b_share)
    varies = (a.var > 0) | (b.var > 0) | ((gap != 0) & (a_share * b_share > 0))
    var = library.xp.where(varies & (var == 0), LEAST_VARIANCE, var)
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
