"""The codes that the facade and the kernels share. The .pxd files repeat their values."""

from enum import IntEnum


class DType(IntEnum):
    FLOAT16 = 0
    BFLOAT16 = 1
    FLOAT32 = 2
    FLOAT64 = 3
    INT8 = 4
    UINT8 = 5
    INT16 = 6
    UINT16 = 7
    INT64 = 8
    BOOL = 9
    INT32 = 10
    UINT32 = 11
    UINT64 = 12


class Activation(IntEnum):
    NONE = 0
    RELU = 1
    LEAKY_RELU = 2
    SILU = 3
    GELU = 4
    GELU_TANH = 5


class Scaling(IntEnum):
    """How a variance becomes rstd. Where the divisor is 0, so is rstd."""

    INSIDE_SQRT = 0  # 1 / sqrt(var + eps)
    OUTSIDE_SQRT = 1  # 1 / (sqrt(var) + eps)
    NONE = 2  # 1


class Pass(IntEnum):
    """Of groups, weights and windows."""

    TALLY = 0
    TALLY_AND_SCORE = 1
    SCORE = 2
    STANDARDIZE = 3
    UNSTANDARDIZE = 4
    WINDOWS = 5
