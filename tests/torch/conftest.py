"""A test that takes `place` runs on the CPU, and on CUDA where there is a device."""

from importlib.util import find_spec

import pytest

pytest.register_assert_rewrite("tests.torch.cases")

collect_ignore_glob = [] if find_spec("torch") else ["*.py"]


def pytest_generate_tests(metafunc):
    if "place" in metafunc.fixturenames:
        import torch

        metafunc.parametrize("place", ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"])


@pytest.fixture(autouse=True)
def _seeded():
    import torch

    torch.manual_seed(0)
