from collections.abc import Sequence
from typing import Any

from fastnorm._arrays import View
from fastnorm._codes import DType, Pass
from fastnorm._results import Grads, GradSums, Moments, Stats

class Norm:
    def forward(
        self,
        *,
        out: object = None,
        return_stats: bool = False,
        moments: Moments | None = None,
        running_mean: object = None,
        running_var: object = None,
        training: bool = False,
        momentum: float = 0.1,
        unbiased: bool = True,
        any_momentum: bool = False,
        residual: object = None,
        total_out: object = None,
        ddof: float = 0,
        skips_nan: bool = False,
        dtype: DType | None = None,
        private: bool = False,
    ) -> Any: ...
    def moments(self, *, skips_nan: bool = False) -> Moments: ...
    def backward(
        self,
        dy: object,
        stats: Stats,
        *,
        needs: Sequence[bool] = (True, True, True),
        out: object = None,
        dtotal: object = None,
        sums: GradSums | None = None,
    ) -> Grads: ...
    def grad_sums(self, dy: object, stats: Stats) -> GradSums: ...
    def requantize(self, mean: object, var: object, ends: object, out_range: float) -> Any: ...

def define(
    operator: str,
    x: object,
    weight: object = None,
    bias: object = None,
    *,
    axis: int | Sequence[int] | None = -1,
    channel_axis: int = 1,
    num_groups: int | None = None,
    mask: object = None,
    activation: str | None = None,
    negative_slope: float = 0.01,
    eps: float = 0.0,
    normalize_variance: bool = True,
    eps_mode: str = "inside_sqrt",
) -> Norm: ...
def rescale(
    x: object,
    mean: object,
    std: object,
    *,
    inverse: bool = False,
    order: str = "K",
    dtype: DType | None = None,
    out: object = None,
) -> Any: ...
def scales_of(std: object, inverse: bool) -> View: ...
def stretch_length(longest_group: int, window: int = 0) -> int: ...
def run_series(
    does: Pass,
    values: object,
    axis: int,
    stretches: object,
    order: object,
    *,
    mask: object = None,
    weights: object = None,
    remainders: object = None,
    table: object = None,
    table_strides: tuple[int, ...] = (),
    skips_nan: bool = False,
    ddof: float = 0.0,
    window: tuple[int, int, int, int, float] = ...,
    dtype: DType | None = None,
    layout: str = "K",
    out: object = None,
) -> Any: ...
