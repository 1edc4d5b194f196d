"""Fast, accurate normalization kernels for NumPy, CuPy and PyTorch arrays."""

# ruff: noqa: E402
from fastnorm._cpu.isa import require_build as _require_build

_require_build()

from fastnorm._config import get_include, get_num_threads, set_num_threads, show_config
from fastnorm._cpu import runtime as _runtime  # noqa: F401
from fastnorm._data.scores import moments, zscore
from fastnorm._data.standardize import standardize, unstandardize
from fastnorm._memory import get_output_cache_limit, set_output_cache_limit
from fastnorm._ops.batch import batch_norm, batch_norm_backward, batch_norm_grad_sums
from fastnorm._ops.fold import fold_batch_norm
from fastnorm._ops.group import group_norm, group_norm_backward
from fastnorm._ops.instance import instance_norm, instance_norm_backward
from fastnorm._ops.layer import layer_norm, layer_norm_backward
from fastnorm._ops.moments import group_moments, merge_moments
from fastnorm._ops.mvn import mvn, mvn_backward
from fastnorm._ops.residual import (
    add_layer_norm,
    add_layer_norm_backward,
    add_rms_norm,
    add_rms_norm_backward,
)
from fastnorm._ops.rms import rms_norm, rms_norm_backward
from fastnorm._results import Grads, GradSums, KeyedMoments, Moments, Stats
from fastnorm._version import __version__

__all__ = [
    "GradSums",
    "Grads",
    "KeyedMoments",
    "Moments",
    "Stats",
    "__version__",
    "add_layer_norm",
    "add_layer_norm_backward",
    "add_rms_norm",
    "add_rms_norm_backward",
    "batch_norm",
    "batch_norm_backward",
    "batch_norm_grad_sums",
    "fold_batch_norm",
    "get_include",
    "get_num_threads",
    "get_output_cache_limit",
    "group_moments",
    "group_norm",
    "group_norm_backward",
    "instance_norm",
    "instance_norm_backward",
    "layer_norm",
    "layer_norm_backward",
    "merge_moments",
    "moments",
    "mvn",
    "mvn_backward",
    "rms_norm",
    "rms_norm_backward",
    "set_num_threads",
    "set_output_cache_limit",
    "show_config",
    "standardize",
    "unstandardize",
    "zscore",
]
