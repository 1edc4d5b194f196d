"""One computation to time."""

from __future__ import annotations

import math
from dataclasses import dataclass

LABELS = {"batch": "batch training", "inference": "batch inference"}


@dataclass(frozen=True)
class Case:
    """A norm on one input.

    `op` is layer or rms (over the last axis), group, instance, batch (training), inference (batch
    norm with running statistics) or mvn (each channel of each sample, without parameters). `shape`
    has the channels on axis 1 whatever the order in memory. The mean of each row or channel is
    drawn from the range `means`, in standard deviations. Inference on integers is MXNet's
    quantized batch norm.
    """

    op: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    channels_last: bool = False
    groups: int = 32
    activation: str | None = None
    masked: bool = False
    per_sample: bool = False
    residual: bool = False
    means: tuple[float, float] = (-1, 1)
    unit: float = 1  # of every other channel
    offset: int | None = None  # in bytes, of the reused output from the input, as caches see it

    @property
    def name(self) -> str:
        """Plain ASCII words, to be typed after -k."""
        layout = "NHWC" if self.channels_last else "NCHW"
        words = [
            "masked" if self.masked else None,
            "per-sample" if self.per_sample else None,
            "add" if self.residual else None,
            f"group({self.groups})" if self.op == "group" else LABELS.get(self.op, self.op),
            self.activation,
            "x".join(map(str, self.shape)),
            layout if len(self.shape) > 2 and not self.over_rows else None,
            self.dtype,
        ]
        return " ".join(filter(None, words))

    @property
    def over_rows(self) -> bool:
        return self.op in ("layer", "rms")

    @property
    def is_integer(self) -> bool:
        return "int" in self.dtype

    @property
    def is_quantized(self) -> bool:
        return self.is_integer and self.op == "inference"

    @property
    def eps(self) -> float:
        return 1e-9 if self.op == "mvn" else 1e-5

    @property
    def features(self) -> int:
        """The length of the weight."""
        return self.shape[-1 if self.over_rows else 1]

    @property
    def spatial(self) -> int:
        return math.prod(self.shape[2:])

    @property
    def axes(self) -> tuple[int, ...]:
        """The axes that one statistic spans; for group norm, besides its channels."""
        rank = len(self.shape)
        if self.over_rows:
            return (rank - 1,)
        spatial = tuple(range(2, rank))
        return (0, *spatial) if self.op in ("batch", "inference") else spatial

    @property
    def order(self) -> tuple[int, ...]:
        """The axes from outermost to innermost in memory."""
        rank = len(self.shape)
        return (0, *range(2, rank), 1) if self.channels_last else tuple(range(rank))

    @property
    def inverse_order(self) -> tuple[int, ...]:
        return tuple(self.order.index(axis) for axis in range(len(self.shape)))

    @property
    def untransposed(self) -> tuple[tuple[int, ...], tuple[int, ...], tuple[int, ...]]:
        """A channels-last case as it lies in memory: its shape, reduced axes and weight's shape."""
        samples, channels = self.shape[:2]
        if self.op == "group":
            split = (self.groups, channels // self.groups)
            return (samples, self.spatial, *split), (1, 3), split
        if 0 in self.axes:
            return (samples * self.spatial, channels), (0,), (channels,)
        return (samples, self.spatial, channels), (1,), (channels,)

    @property
    def parameter_shape(self) -> tuple[int, ...]:
        """The shape in which the weight broadcasts against the input."""
        if self.over_rows:
            return (self.features,)
        samples = self.shape[0] if self.per_sample else 1
        return (samples, self.features) + (1,) * (len(self.shape) - 2)
