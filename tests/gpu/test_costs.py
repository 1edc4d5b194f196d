"""The costs that `python -m bench gpu_costs` counts. Nothing here depends on a time."""

import pytest

from tests.gpu.steps import step
from tests.support.problems import each

pytest.importorskip("torch")

from bench import gpu_costs as costs

pytestmark = pytest.mark.usefixtures("emulated")


@each("operator", ["layer_norm", "rms_norm"])
def test_backward_reads_long_rows_at_most_twice(operator):
    assert [costs.passes(operator, length) for length in (8192, 8196, 2**17)] == [3, 5, 5]


def test_rms_norm_keeps_no_sums_for_a_bias():
    assert 2 * costs.scratch("rms_norm") == costs.scratch("layer_norm")


def test_images_of_many_sizes_share_a_few_kernels():
    assert costs.distinct(costs.instance_norms()) <= 20
    assert max(costs.distinct(costs.unet_norms(last)) for last in (False, True)) <= 30


@each("length", [5120, 6144, 7168])
def test_a_held_row_of_features_has_no_padding(length):
    assert all(kernel.whole for kernel in step("rms_norm", (8, length), "float32").kernels[:2])


def test_the_merge_of_ranks_does_not_grow_with_them():
    assert costs.merge_operations(64) == costs.merge_operations(2)


def test_the_host_times_run():
    assert all(target.value > 0 for target in costs.host_times(rounds=1))
