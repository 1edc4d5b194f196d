"""The types in the public signatures.

A forward function has three overloads: without statistics, with them, and a last one for a flag
or a kind of array that is known only at run time.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal, Protocol, TypedDict, TypeVar

from fastnorm._results import Moments

ActivationName = Literal["relu", "leaky_relu", "silu", "gelu", "gelu_tanh"]
EpsMode = Literal["inside_sqrt", "outside_sqrt"]
Axis = int | Sequence[int] | None
Needs = Sequence[bool]
ArrayLike = object  # all that NumPy, CuPy or DLPack can read
Kind = TypeVar("Kind")  # of array
Kind_co = TypeVar("Kind_co", covariant=True)


# These find the kind of array that a result has, with no import of torch or CuPy. It is the kind
# that the array's own conversions give: a Tensor for a Parameter, floats for integers.
class NdArray(Protocol[Kind_co]):
    @property
    def strides(self) -> tuple[int, ...]: ...
    def astype(self, dtype: str, /) -> Kind_co: ...


class Tensor(Protocol[Kind_co]):
    def contiguous(self) -> Kind_co: ...


Array = NdArray[Kind] | Tensor[Kind]


class CommonOptions(TypedDict, total=False):
    eps: float
    out: ArrayLike


class ActivatedOptions(CommonOptions, total=False):
    activation: ActivationName | None
    negative_slope: float


class ChannelOptions(ActivatedOptions, total=False):
    channel_axis: int
    mask: ArrayLike
    moments: Moments | None


class BatchOptions(ChannelOptions, total=False):
    running_mean: ArrayLike
    running_var: ArrayLike
    training: bool
    momentum: float
    unbiased: bool


class AxisOptions(ActivatedOptions, total=False):
    axis: Axis
    mask: ArrayLike


class AddOptions(ActivatedOptions, total=False):
    axis: Axis
    total_out: ArrayLike


class MvnOptions(CommonOptions, total=False):
    normalize_variance: bool
    eps_mode: EpsMode
    mask: ArrayLike
    moments: Moments | None
