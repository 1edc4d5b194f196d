"""The calls of the front end that z-scores are made of."""

from __future__ import annotations

from typing import Any

from fastnorm import _core
from fastnorm._arrays import CPU, View, view
from fastnorm._containers import Sample
from fastnorm._data.options import Axes, Scoring
from fastnorm._results import Moments


def measure(sample: Sample, axes: Axes) -> Moments:
    """On the sample's device, and 0 where nothing was counted."""
    norm = _core.define("mvn", sample.values, axis=axes, mask=sample.mask)
    return norm.moments(skips_nan=sample.nan_policy == "omit")


def normalize(
    sample: Sample, options: Scoring, out: Any, given: Moments | None = None, stats: bool = False
) -> Any:
    """y, or with `stats` y and the Stats."""
    axes, ddof, dtype, _ = options
    return _core.define("mvn", sample.values, axis=axes, mask=sample.mask).forward(
        moments=given,
        ddof=ddof,
        skips_nan=sample.nan_policy == "omit",
        dtype=dtype,
        out=out,
        return_stats=stats,
        private=True,
    )


def on_host(array: Any) -> Any:
    found = view(array, "an array")
    return found.library.download(found.obj)


def beside(x: View, array: Any) -> Any:
    """A NumPy array, on x's device and in its library."""
    return x.library.xp.asarray(array) if x.device == CPU else x.library.upload(array, x.device)


def moments_on_host(found: Moments) -> Moments:
    return Moments(*map(on_host, (found.count, found.mean, found.var)))


def moments_beside(x: View, found: Moments) -> Moments:
    return Moments(*[beside(x, field) for field in (found.count, found.mean, found.var)])
