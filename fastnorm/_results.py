"""The values that functions return beside arrays, and take back. Pickles name this module."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Generic, NamedTuple

from fastnorm._arrays import Arithmetic, Shape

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
    """The moments of each statistic's values. All three are 0 where nothing was counted.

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
