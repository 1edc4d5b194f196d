"""Checks a wheel with only NumPy: its threads, and each norm, forward and backward, on each ISA."""

import sys
import sysconfig

import numpy as np
from support import reference

import fastnorm
from fastnorm._cpu import driver, isa


def check(function, x, dy, *parameters, **options):
    y, stats = getattr(fastnorm, function)(x, *parameters, **options, return_stats=True)
    grads = getattr(fastnorm, f"{function}_backward")(dy, x, stats, *parameters, **options)
    exact = getattr(reference, function)(x, *parameters, **options)
    exact.y.check(y)
    reference.ExactGrads(*exact.backward(dy, None)).check(grads)


def main():
    fastnorm.show_config()
    fastnorm.set_num_threads(2)
    assert fastnorm.get_num_threads() == 2, "the wheel was built without OpenMP"
    rng = np.random.default_rng(0)
    for name in set(isa.built()) & set(isa.supported()):
        driver.use_isa(name)
        for dtype in np.float16, np.float32, np.float64:
            x, dy = rng.standard_normal((2, 4, 24, 30, 24)).astype(dtype)
            weight, bias = rng.standard_normal((2, 24)).astype(dtype)
            for axis in 1, -1:
                check("batch_norm", x, dy, weight, bias, channel_axis=axis)
                check("instance_norm", x, dy, weight, bias, channel_axis=axis)
                check("group_norm", x, dy, 4, weight, bias, channel_axis=axis, activation="silu")
                check("layer_norm", x, dy, weight, bias, axis=axis)
                check("rms_norm", x, dy, weight, axis=axis)
                check("mvn", x, dy, axis=(2, axis))
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        assert not sys._is_gil_enabled(), "one of the modules turned the GIL on"


if __name__ == "__main__":
    main()
