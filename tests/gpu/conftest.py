import pytest

from tests.gpu.devices import Emulated
from tests.gpu.emulator import driver


@pytest.fixture
def emulated():
    if not driver.is_installed():
        pytest.skip("needs CuPy, and no real --device")
    device = Emulated()
    with device.active():
        yield device
