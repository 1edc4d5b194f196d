"""The demo, and the examples of the C API, built and run as a user would."""

import re
import shutil

import pytest

from tests.support.interpreters import CHECKOUT, ROOT, each_installation, needs_threads

EXAMPLES = ROOT / "examples"
IMAGES = """
    import numpy as np
    from numpy.testing import assert_array_equal

    import blocks
    import fastnorm

    rng = np.random.default_rng(0)
    images = rng.integers(0, 256, (6, 200, 300, 3), dtype=np.uint8)
"""


def install_downstream(python, folder, **flags):
    ignored = shutil.ignore_patterns("build", "*.c")
    source = shutil.copytree(EXAMPLES / "downstream", folder / "source", ignore=ignored)
    options = ["--no-build-isolation", "--no-deps", "--no-index", "--target", folder / "site"]
    python.command("-m", "pip", "install", *options, source, **flags)
    return folder / "site"


@each_installation
def test_the_downstream_package(python, tmp_path):
    code = """
        x, dy = rng.standard_normal((2, 3, 9, 7, 32), dtype=np.float32)
        weight, bias = rng.standard_normal((2, 32), dtype=np.float32)
        options = {"channel_axis": -1, "activation": "silu"}
        y, stats = fastnorm.group_norm(x, 8, weight, bias, **options, return_stats=True)
        grads = fastnorm.group_norm_backward(dy, x, stats, 8, weight, bias, **options)

        results = blocks.group_norm_silu(x, 8, weight, bias)
        results += blocks.group_norm_silu_backward(dy, x, *results[1:], weight, bias)
        for result, expected in zip(results, (y, stats.mean, stats.rstd, *grads), strict=True):
            assert_array_equal(result, expected, strict=True)
        assert_array_equal(blocks.standardize_images(images), fastnorm.mvn(images, axis=(1, 2)))

        with np.testing.assert_raises_regex(ValueError, "num_groups must .* divide"):
            blocks.group_norm_silu(x, 5, weight, bias)
    """
    python.run(IMAGES, code, also=[install_downstream(python, tmp_path, CFLAGS="-O0")])


@needs_threads
@each_installation
def test_calls_inside_the_callers_prange_start_no_threads(python, tmp_path):
    """The wheel has its own copy of the OpenMP runtime, which knows nothing of that loop."""
    code = """
        import os

        before = len(os.listdir("/proc/self/task"))
        result = blocks.standardize_images(images)
        assert len(os.listdir("/proc/self/task")) == before + 2
        assert_array_equal(result, fastnorm.mvn(images, axis=(1, 2)))
        assert fastnorm.get_num_threads() == 3
    """
    site = install_downstream(python, tmp_path, CFLAGS="-O0 -fopenmp", LDFLAGS="-fopenmp")
    python.run(IMAGES, code, also=[site], OMP_NUM_THREADS=3, OMP_MAX_ACTIVE_LEVELS=2)


@each_installation
def test_the_manuals_example_builds_with_no_settings(python, tmp_path):
    source = re.search(r"```cython\n(.*?)```", (ROOT / "docs/c-api.md").read_text(), re.DOTALL)[1]
    (tmp_path / "norms.pyx").write_text(source)
    python.cythonize(tmp_path / "norms.pyx")
    code = """
        import numpy as np
        import fastnorm, norms

        x = np.random.default_rng(0).standard_normal((2, 6, 4, 5), dtype=np.float32)
        expected = fastnorm.group_norm(x, 3)
        norms.normalize_in_place(x, 3)
        np.testing.assert_array_equal(x, expected)
    """
    python.run(code, cwd=tmp_path)


@each_installation
def test_the_numba_example(python):
    pytest.importorskip("numba")
    code = """
        import runpy
        import numpy as np
        import fastnorm

        recur = runpy.run_module("numba_layer_norm", run_name="__main__")["recur"]
        weight, bias, *inputs = np.random.default_rng(0).standard_normal((9, 50), dtype=np.float32)
        expected = 0
        for step, state in zip(inputs, recur(np.array(inputs), weight, bias), strict=True):
            expected = fastnorm.layer_norm(expected + step, weight, bias)
            np.testing.assert_array_equal(state, expected, strict=True)
    """
    assert "variance 1.000" in python.run(code, also=[EXAMPLES])


def test_the_demo_is_accurate_on_every_row():
    pytest.importorskip("skimage")
    output = CHECKOUT.command(EXAMPLES / "demo.py")
    errors = re.findall(r"(?:NCHW|NHWC) +(?:forward|backward) +(\S+)", output)
    errors += re.findall(r"crops of different sizes.*? fastnorm +(\S+)", output, re.DOTALL)
    errors += re.findall(r"rolling z-score.*? fastnorm +(\S+)", output, re.DOTALL)
    assert len(errors) == 18
    assert all(float(error) < 1e-6 for error in errors), output
