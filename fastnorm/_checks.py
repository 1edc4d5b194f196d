"""Reads the arguments that are not arrays. Each function returns its argument in one plain form."""

from __future__ import annotations

import math
import numbers
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any, TypeVar

import numpy

T = TypeVar("T")

BOOLEAN = (bool, numpy.bool_)
WHOLE = (*BOOLEAN, numbers.Integral)


def is_sequence(value: object) -> bool:
    return isinstance(value, (tuple, list, range)) or getattr(value, "ndim", 0) == 1


def flag(value: object, name: str) -> bool:
    if isinstance(value, WHOLE) and value in (0, 1):
        return bool(value)
    raise TypeError(f"{name} is {value!r}, but must be True or False")


def integer(value: Any, name: str) -> int:
    if type(value) is int:
        return value
    if not isinstance(value, BOOLEAN):
        try:
            return operator.index(value)
        except TypeError:
            pass
    raise TypeError(f"{name} is {value!r}, but must be an integer")


def real(value: Any, name: str) -> float:
    is_scalar_array = getattr(value, "shape", None) == () and hasattr(value, "item")
    plain = value.item() if is_scalar_array else value
    if type(plain) is not int and (not isinstance(plain, numbers.Real) or isinstance(plain, bool)):
        raise TypeError(f"{name} is {value!r}, but must be a real number")
    try:
        return float(plain)
    except OverflowError:
        return math.inf


def number(value: Any, name: str, low: float = -math.inf, high: float = math.inf) -> float:
    """A finite real number within the limits."""
    plain = value if type(value) is float else real(value, name)
    if not (math.isfinite(plain) and low <= plain <= high):
        limits = f"from {low:g} to {high:g}" if high < math.inf else f"finite and at least {low:g}"
        raise ValueError(
            f"{name} is {value!r}, but must be {limits if low > -math.inf else 'finite'}"
        )
    return plain


def count(value: Any, name: str) -> int | float:
    """A sum of weights is one too."""
    is_whole = isinstance(value, numbers.Integral)
    if isinstance(value, bool) or not 0 <= value <= (
        sys.maxsize if is_whole else sys.float_info.max
    ):
        limit = "from 0 to 2**63 - 1" if is_whole else "finite, and 0 or more"
        raise ValueError(f"{name} is {value}, but must be a number that is {limit}")
    return int(value) if is_whole else float(value)


def choice(value: Any, name: str, choices: Mapping[Any, T]) -> T:
    is_name = value is None or isinstance(value, str)
    if is_name and value in choices:
        return choices[value]
    error = ValueError if is_name else TypeError
    raise error(f"{name} is {value!r}, but must be one of {', '.join(map(repr, choices))}")


def axis(value: object, name: str, rank: int) -> int:
    index = integer(value, name)
    if not -rank <= index < rank:
        raise ValueError(f"{name} is {index}, which is out of range for an array of rank {rank}")
    return index % rank


def axes(value: Any, name: str, rank: int) -> tuple[int, ...]:
    """One axis, a sequence of them, or None for all. They come back sorted and not negative."""
    if value is None:
        return tuple(range(rank))
    if type(value) is int:
        return (axis(value, name, rank),)
    given = value if is_sequence(value) else [value]
    distinct = {axis(each, name, rank) for each in given}
    if len(distinct) < len(given):
        raise ValueError(f"{name} is {value!r}, but must not name an axis twice")
    return tuple(sorted(distinct))


def broadcasts(shape: Sequence[Any], full: Sequence[Any]) -> bool:
    """Whether it has the same rank, and each size is 1 or the same. Dask's unknown size is NaN."""
    return len(shape) == len(full) and not any(
        size != 1 and (size < wanted or size > wanted)
        for size, wanted in zip(shape, full, strict=True)
    )


def mask(dtype: object, shape: Sequence[Any], x_shape: Sequence[Any]) -> None:
    """`dtype` is any library's type, or its name."""
    spelling = str(getattr(dtype, "name", dtype)).removeprefix("torch.")
    if not spelling.lower().startswith(("bool", "int", "uint")):
        raise TypeError(f"mask is {spelling}, but must be bool or integer, true where x is valid")
    if len(shape) != len(x_shape):
        raise ValueError(
            f"mask has shape {tuple(shape)}, but must have the rank of x, {tuple(x_shape)}: "
            "add axes of size 1 by indexing it with None"
        )
    if not broadcasts(shape, x_shape):
        raise ValueError(
            f"mask has shape {tuple(shape)}, but each size must be 1 or that of x, {tuple(x_shape)}"
        )


def needs(value: Any) -> tuple[Any, ...]:
    wanted = tuple(value) if is_sequence(value) else ()
    if len(wanted) != 3:
        error = ValueError if is_sequence(value) else TypeError
        raise error(f"needs is {value!r}, but must be three flags: for dx, dweight and dbias")
    return wanted
