"""nGraph's MVN, and version 6 of it from OpenVINO. With no axis to reduce, both give zeros."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any, Literal

from fastnorm import _checks, _core
from fastnorm._arrays import view
from fastnorm.compat._docstrings import documented

__all__ = ["mvn", "mvn6"]

_EpsMode = Literal["inside_sqrt", "outside_sqrt", "INSIDE_SQRT", "OUTSIDE_SQRT"]


@documented
def mvn(
    data: Any,
    *,
    across_channels: bool = True,
    normalize_variance: bool = True,
    eps: float = 1e-9,
    reduction_axes: Iterable[int] | None = None,
) -> Any:
    """``data - mean``, over ``sqrt(variance + eps)`` if `normalize_variance`.

    It reduces `reduction_axes` if there are any. Otherwise it reduces from axis 1 on if
    `across_channels`, and from axis 2 on if not.

    Examples
    --------
    >>> ngraph.mvn([[1.0, 5.0]], normalize_variance=False)
    array([[-2.,  2.]])
    """
    x = view(data, "data")
    rank = len(x.shape)
    first = 1 if _checks.flag(across_channels, "across_channels") else 2
    given = () if reduction_axes is None else _axes(reduction_axes, "reduction_axes", 0, rank)
    axes = given or tuple(range(first, rank))
    norm = _core.define("mvn", x, axis=axes, normalize_variance=normalize_variance, eps=eps)
    return norm.forward()


@documented
def mvn6(data: Any, axes: Any, *, normalize_variance: bool, eps: float, eps_mode: _EpsMode) -> Any:
    """MVN over `axes`, which may be negative or repeated.

    The divisor is ``sqrt(variance + eps)`` for the `eps_mode` "inside_sqrt", and
    ``sqrt(variance) + eps`` for "outside_sqrt". Capitals, as in OpenVINO's files, will do too.

    Examples
    --------
    >>> ngraph.mvn6([[1.0, 5.0]], [-1], normalize_variance=True, eps=2, eps_mode="outside_sqrt")
    array([[-0.5,  0.5]])
    """
    x = view(data, "data")
    rank = len(x.shape)
    norm = _core.define(
        "mvn",
        x,
        axis=_axes(axes, "axes", -rank, rank),
        normalize_variance=normalize_variance,
        eps=eps,
        eps_mode=eps_mode.lower() if isinstance(eps_mode, str) else eps_mode,
    )
    return norm.forward()


def _axes(value: Any, name: str, lowest: int, rank: int) -> tuple[int, ...]:
    """Ascending, with repeats merged."""
    plain = value.tolist() if hasattr(value, "tolist") else value
    given = plain if isinstance(plain, Iterable) else [plain]
    indices = [_checks.integer(each, f"an entry of {name}") for each in given]
    for index in indices:
        if not lowest <= index < rank:
            raise ValueError(f"{name} holds {index}, but each must be from {lowest} to {rank - 1}")
    return tuple(sorted({index % rank for index in indices}))
