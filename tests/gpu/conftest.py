import pytest

from tests.gpu.devices import Emulated
from tests.gpu.emulator import driver


@pytest.fixture
def emulated():
    if not driver.is_installed():
        pytest.skip("needs CuPy and, where there is a GPU, --device emulator")
    device = Emulated()
    with device.active():
        yield device
