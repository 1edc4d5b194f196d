"""NumPy, CuPy and torch arrays, on either back end."""

from __future__ import annotations

from typing import Any

from fastnorm import _core
from fastnorm._arrays import view
from fastnorm._data.options import Axes, Rescaling, Scoring
from fastnorm._results import Moments


def moments(x: Any, mask: Any, axes: Axes, nan_policy: str) -> Moments:
    array = view(x, "x")

    def measure(skips_nan: bool) -> Moments:
        return _core.define("mvn", array, axis=axes, mask=mask).moments(skips_nan=skips_nan)

    found = measure(nan_policy == "omit")
    if nan_policy == "raise":
        with array.library.activate(array.device):
            # Infinities spoil a mean too, but only NaN changes a count.
            is_spoilt = (found.mean != found.mean).any().item()
            if is_spoilt and (measure(True).count != found.count).any().item():
                raise ValueError("x holds NaN, and nan_policy is 'raise'")
    return found


def zscore(x: Any, mask: Any, given: Moments | None, options: Scoring, out: Any = None) -> Any:
    """`given` is the moments of a whole that x is a chunk of."""
    axes, ddof, nan_policy, dtype = options
    if nan_policy == "raise" and given is None:
        moments(x, mask, axes, nan_policy)
    return _core.define("mvn", x, axis=axes, mask=mask, eps=0.0).forward(
        moments=given, ddof=ddof, skips_nan=nan_policy == "omit", dtype=dtype, out=out
    )


def rescale(x: Any, mean: Any, std: Any, options: Rescaling, out: Any = None) -> Any:
    inverse, order, dtype = options
    return _core.rescale(x, mean, std, inverse=inverse, order=order, dtype=dtype, out=out)
