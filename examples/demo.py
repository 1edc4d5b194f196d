"""Four norms on a photograph, crops of it in many sizes and a rolling z-score, beside NumPy."""

from __future__ import annotations

import time
import timeit
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from rich import box
from rich.console import Console
from rich.table import Table
from skimage import data

import fastnorm

EPS = 1e-5
COLOURS = 3
PATCH = 4
CROPS = 300
WINDOW = 250

Arrays = tuple[np.ndarray, ...]


def photograph() -> np.ndarray:
    """NASA's portrait of Eileen Collins as an (N, C, H, W) batch of its four quarters.

    Each 4 x 4 patch becomes 16 channels for each colour, as in a network's first layer.
    """
    image = data.astronaut().astype(np.float32)
    side = len(image) // 2 // PATCH
    cut = image.reshape(2, side, PATCH, 2, side, PATCH, COLOURS)
    return cut.transpose(0, 3, 6, 2, 5, 1, 4).reshape(4, -1, side, side)


def channels_last(x: np.ndarray) -> np.ndarray:
    """The same values and shape, stored as NHWC. fastnorm reads the layout from the strides."""
    return np.ascontiguousarray(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


@dataclass(frozen=True)
class PlainNorm:
    """The textbook formulas, over `axes` of x seen as (N, colour, patch position, H, W)."""

    axes: tuple[int, ...]

    def forward(self, x: np.ndarray, parameters: Arrays) -> tuple[np.ndarray, Arrays]:
        grouped = self.group(x)
        centred = grouped - grouped.mean(self.axes, keepdims=True)
        rstd = 1 / np.sqrt(np.square(centred).mean(self.axes, keepdims=True) + EPS)
        y = h = (centred * rstd).reshape(x.shape)
        if parameters:
            weight, bias = parameters
            y = h * weight[:, None, None] + bias[:, None, None]
        return y, (h, rstd)

    def backward(self, dy: np.ndarray, saved: Arrays, parameters: Arrays) -> Arrays:
        h, rstd = saved
        parameter_grads: Arrays = ()
        if parameters:
            parameter_grads = (dy * h).sum((0, 2, 3)), dy.sum((0, 2, 3))
            dy = dy * parameters[0][:, None, None]
        g, h = self.group(dy), self.group(h)
        dx = g - g.mean(self.axes, keepdims=True) - h * (g * h).mean(self.axes, keepdims=True)
        return (dx * rstd).reshape(dy.shape), *parameter_grads

    @staticmethod
    def group(x: np.ndarray) -> np.ndarray:
        return x.reshape(len(x), COLOURS, -1, *x.shape[2:])


@dataclass(frozen=True)
class Norm:
    name: str
    forward: Callable
    backward: Callable
    plain: PlainNorm
    leading: tuple[int, ...] = ()  # the arguments before weight and bias
    affine: bool = True


NORMS = [
    Norm("batch", fastnorm.batch_norm, fastnorm.batch_norm_backward, PlainNorm((0, 3, 4))),
    Norm("instance", fastnorm.instance_norm, fastnorm.instance_norm_backward, PlainNorm((3, 4))),
    Norm(
        "group",
        fastnorm.group_norm,
        fastnorm.group_norm_backward,
        PlainNorm((2, 3, 4)),
        leading=(COLOURS,),
    ),
    Norm(
        "MVN",
        partial(fastnorm.mvn, axis=(1, 2, 3)),
        partial(fastnorm.mvn_backward, axis=(1, 2, 3), eps=EPS),
        PlainNorm((1, 2, 3, 4)),
        affine=False,
    ),
]


def error(results: Arrays, exact: Arrays) -> float:
    """The worst array's largest error, as a fraction of its largest value."""
    # fastnorm's gradients end in None where there are no parameters.
    pairs = zip(results[: len(exact)], exact, strict=True)
    return float(np.max([np.abs(got - want).max() / np.abs(want).max() for got, want in pairs]))


def milliseconds(call: Callable[[], object]) -> float:
    return 1e3 * min(timeit.repeat(call, number=1, repeat=15))


def compare(
    norm: Norm, x: np.ndarray, dy: np.ndarray, parameters: Arrays
) -> dict[str, tuple[float, float, float, float]]:
    """For each pass: fastnorm's error, NumPy's error, fastnorm's time and NumPy's time."""
    wide = tuple(parameter.astype(np.float64) for parameter in parameters)
    exact_y, exact_saved = norm.plain.forward(x.astype(np.float64), wide)
    exact_grads = norm.plain.backward(dy.astype(np.float64), exact_saved, wide)

    forward = partial(norm.forward, x, *norm.leading, *parameters, eps=EPS, return_stats=True)
    y, stats = forward()
    backward = partial(norm.backward, dy, x, stats, *norm.leading, *parameters)

    plain_forward = partial(norm.plain.forward, x, parameters)
    plain_y, saved = plain_forward()
    plain_backward = partial(norm.plain.backward, dy, saved, parameters)

    return {
        "forward": (
            error((y,), (exact_y,)),
            error((plain_y,), (exact_y,)),
            milliseconds(forward),
            milliseconds(plain_forward),
        ),
        "backward": (
            error(backward(), exact_grads),
            error(plain_backward(), exact_grads),
            milliseconds(backward),
            milliseconds(plain_backward),
        ),
    }


def norms_table() -> Table:
    x = photograph()
    rng = np.random.default_rng(0)
    dy = rng.standard_normal(x.shape, dtype=np.float32)
    weight, bias = rng.standard_normal((2, x.shape[1]), dtype=np.float32)

    table = Table(
        "norm",
        "layout",
        "pass",
        title=f"\nA photograph as a float32 batch of shape {x.shape}",
        caption="Errors are against float64, over the largest value. Times are the best of 15.",
        box=box.SIMPLE_HEAD,
        collapse_padding=True,
    )
    for heading in "fastnorm\nerror", "NumPy\nerror", "fastnorm\nms", "NumPy\nms", "speed-up":
        table.add_column(heading, justify="right")

    for norm in NORMS:
        parameters = (weight, bias) if norm.affine else ()
        for layout, arrange in ("NCHW", np.ascontiguousarray), ("NHWC", channels_last):
            results = compare(norm, arrange(x), arrange(dy), parameters)
            for direction, (our_error, their_error, ours, theirs) in results.items():
                errors = f"{our_error:.1e}", f"{their_error:.1e}"
                times = f"{ours:.3f}", f"{theirs:.3f}", f"{theirs / ours:.1f}x"
                table.add_row(norm.name, layout, direction, *errors, *times)
    return table


def crops() -> list[np.ndarray]:
    """uint8 views of the photograph, no two of the same size."""
    image, rng = data.astronaut(), np.random.default_rng(0)
    sides = np.arange(32, 257)
    heights, widths = np.divmod(rng.choice(len(sides) ** 2, CROPS, replace=False), len(sides))
    corners = rng.integers(0, 256, (CROPS, 2))
    places = zip(corners, sides[heights], sides[widths], strict=True)
    return [image[top : top + height, left : left + width] for (top, left), height, width in places]


def plain_mvn(crop: np.ndarray, dtype: type = np.float32) -> np.ndarray:
    centred = crop - crop.mean((0, 1), dtype)
    return centred / np.sqrt(np.square(centred).mean((0, 1)) + EPS)


def crops_table() -> Table:
    table = Table(
        "library",
        title=f"{CROPS} crops of different sizes, each colour normalized",
        caption="Each call is timed once. The error is the worst crop's.",
        box=box.SIMPLE_HEAD,
        min_width=60,
    )
    for heading in "error", "total ms":
        table.add_column(heading, justify="right")
    libraries = {"fastnorm": partial(fastnorm.mvn, axis=(0, 1), eps=EPS), "NumPy": plain_mvn}
    for name, normalize in libraries.items():
        seconds, errors = 0.0, []
        for crop in crops():
            start = time.perf_counter()
            y = normalize(crop)
            seconds += time.perf_counter() - start
            errors.append(error((y,), (plain_mvn(crop, np.float64),)))
        table.add_row(name, f"{max(errors):.1e}", f"{1e3 * seconds:.1f}")
    return table


def plain_rolling(x: np.ndarray) -> np.ndarray:
    """From running sums, whose time does not depend on the window."""
    totals = np.cumsum(np.pad([x, x * x], [(0, 0), (1, 0)]), axis=1)
    mean, square = (totals[:, WINDOW:] - totals[:, :-WINDOW]) / WINDOW
    return (x[WINDOW - 1 :] - mean) / np.sqrt(square - mean * mean)


def rolling_table() -> Table:
    prices = 10_000 + 0.05 * np.random.default_rng(0).standard_normal(1_000_000).cumsum()
    sampled = np.lib.stride_tricks.sliding_window_view(prices, WINDOW)[::1000]
    moved = sampled - sampled[:, -1:]
    exact = -moved.mean(1) / moved.std(1)

    table = Table(
        "library",
        title=f"A rolling z-score of a million prices, over the last {WINDOW}",
        caption="The error is the largest in z, of every thousandth window.",
        box=box.SIMPLE_HEAD,
        min_width=60,
    )
    for heading in "error", "ms":
        table.add_column(heading, justify="right")
    libraries = {
        "fastnorm": lambda: fastnorm.zscore(prices, window=WINDOW)[WINDOW - 1 :],
        "NumPy": partial(plain_rolling, prices),
    }
    for name, score in libraries.items():
        worst = np.abs(score()[::1000] - exact).max()
        table.add_row(name, f"{worst:.1e}", f"{milliseconds(score):.1f}")
    return table


def main() -> None:
    fastnorm.show_config()
    Console().print(norms_table(), crops_table(), rolling_table())


if __name__ == "__main__":
    main()
