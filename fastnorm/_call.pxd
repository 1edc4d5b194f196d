# What the front end hands to a back end: one checked and planned call.
#
# Every norm, in any dense layout, is one five-level loop over memory:
#
#     x[sample][row][group][channel][run]
#       kept    reduced kept  reduced reduced
#
# There is one statistic for each (sample, group), and the weight is constant along `run`.
#
#                         samples  rows  groups  channels  run
#     batch, NCHW            1      N      C        1      HW
#     batch, NHWC            1     NHW     C        1       1
#     instance, NCHW         N      1      C        1      HW
#     group, NCHW            N      1      G       C/G     HW
#     group, NHWC            N     HW      G       C/G      1
#     layer, last axis       M      1      1        D       1
#     layer, C of NCHW       N      C     HW        1       1
#
# A back end may assume that arrays are aligned, in native byte order, on one device, and dense:
#
# - full-size arrays as [sample][row][group][channel][run];
# - statistics as [sample][group];
# - weight, bias and their gradients by `weight_stride`, the boolean mask by `mask_stride`.
#
# Any size may be 0. A full-size output may be the very memory of a full-size input of its type;
# nothing else that is written overlaps anything. An array that is NULL is absent or not wanted.
# On the CPU, weight, bias, and the given and running mean and variance need not be aligned.

from libc.stdint cimport int64_t, uint8_t


cdef enum Level:
    SAMPLE, ROW, GROUP, CHANNEL, RUN, LEVELS


cdef struct Loops:
    Py_ssize_t size[5]
    # In elements. Weight and mask are dense over the levels they vary along, 0 elsewhere.
    Py_ssize_t weight_stride[5]
    Py_ssize_t mask_stride[5]
    Py_ssize_t weight_size


# _codes.py repeats the values of these three.
cdef enum DType:
    FLOAT16, BFLOAT16, FLOAT32, FLOAT64, INT8, UINT8, INT16, UINT16, INT64, BOOL
    INT32, UINT32, UINT64


cdef enum Activation:
    IDENTITY, RELU, LEAKY_RELU, SILU, GELU, GELU_TANH


# How a variance becomes rstd. Where the divisor is 0, so is rstd.
cdef enum Scaling:
    INSIDE_SQRT   # 1 / sqrt(var + eps)
    OUTSIDE_SQRT  # 1 / (sqrt(var) + eps)
    UNSCALED      # 1


cdef struct Buffer:
    void* data
    DType dtype


# Forward: y = activation(h * weight + bias) where the mask is true, else 0; h = (x - mean) * rstd.
#
# Backward, with g = dy * activation'(h * weight + bias):
#
#     dx = rstd * (g * weight - E[g * weight] - h * E[g * weight * h] * k) + dtotal
#     dweight = sum(g * h),  dbias = sum(g)
#
# The first mean drops out unless `centred`, and both do if `frozen`. k is 1 for INSIDE_SQRT, 0 for
# UNSCALED, and for OUTSIDE_SQRT 1 / (1 - eps * rstd) where that is positive, else 0. A term that
# drops out is not computed, so a NaN in x does not reach dx through it.
#
# A Buffer is of any float type, unless its note says otherwise.
cdef struct Call:
    Loops loops
    # In a forward call without a residual, also UINT8, INT16, UINT16, or on the CPU any type.
    Buffer x
    Buffer weight, bias
    const uint8_t* mask
    bint centred  # false for RMS norm: the mean is 0, and var is the mean square
    Scaling scaling
    double eps
    Activation activation
    double negative_slope

    # Forward writes these, and backward reads mean and rstd. All are 0 where the count is, except
    # that UNSCALED always gives an rstd of 1.
    double* mean
    double* rstd
    double* var
    int64_t* count
    Buffer given_count  # INT64 or FLOAT64. It goes with the given statistics or sums.

    # Forward
    Buffer y
    Buffer residual, total  # total = x + residual, as stored, is normalized. Never masked.
    Buffer given_mean, given_var  # used instead of x's own
    Buffer running_mean, running_var  # blended with the statistics used, where the count allows
    double momentum
    bint unbiased
    double ddof  # if not 0, rstd is of var * count / (count - ddof), and NaN unless count > ddof
    bint skips_nan  # a NaN in x is left out of the statistics, and stays NaN in y

    # Backward
    Buffer dy, dtotal
    Buffer dx  # of x's type
    Buffer dweight, dbias  # either may be wanted though weight or bias is absent
    # Batch norm's sums of g and g * h over all shards, to use instead of this shard's own.
    # They override `frozen`.
    const double* given_dy
    const double* given_dy_xhat
    bint frozen


cdef inline Py_ssize_t item_size(DType dtype) noexcept nogil:
    if dtype == FLOAT32 or dtype == INT32 or dtype == UINT32:
        return 4
    if dtype == FLOAT64 or dtype == INT64 or dtype == UINT64:
        return 8
    return 1 if dtype == INT8 or dtype == UINT8 or dtype == BOOL else 2


cdef inline double given_count_at(const Call* call, Py_ssize_t at) noexcept nogil:
    if call.given_count.dtype == INT64:
        return (<const int64_t*>call.given_count.data)[at]
    return (<const double*>call.given_count.data)[at]
