"""The way from a public function to a launch: CuPy's own arrays, devices, and missing pieces."""

import ctypes
import re
import sys
from contextlib import nullcontext
from types import SimpleNamespace

import numpy as np
import pytest

import fastnorm
from fastnorm import _codes
from fastnorm._gpu import compiler, launcher
from fastnorm._gpu.plan import Options, Variant
from fastnorm._gpu.walk import Layout, divisor
from tests.gpu.devices import Emulated, RealCuPy, RealTorch, gpu_count
from tests.gpu.emulator.arrays import current_device, on_device
from tests.support.inputs import FLOATS
from tests.support.problems import LAYOUTS, SIX_NORMS, each, make


@pytest.fixture
def emulated():
    device = Emulated()
    with device.active():
        yield device


@pytest.fixture
def uncached():
    """For a test that changes what the compiler finds."""

    def clear():
        compiler.compiler_options.cache_clear()
        compiler.kernel_for.cache_clear()

    clear()
    yield
    clear()


def test_the_call_is_packed_in_the_order_of_its_struct():
    body = re.search(r"struct Call \{(.*?)\};", compiler.kernel_source(), re.DOTALL)[1]
    fields = re.findall(r"(\w+)[,;]", re.sub("//.*", "", body))
    assert fields == [*launcher.POINTERS, *launcher.BUFFERS, *launcher.SCRATCH, *launcher.NUMBERS]


@each("name", ["DType", "Activation", "Scaling"])
def test_the_kernels_know_the_same_codes(name):
    body = re.search(rf"enum {name} \{{(.*?)\}};", compiler.kernel_source(), re.DOTALL)[1]
    written = re.sub("IDENTITY|UNSCALED", "NONE", body.replace("ABSENT = -1,", ""))
    codes = {code.value: code.name for code in getattr(_codes, name)}
    assert dict(enumerate(re.findall(r"\w+", written))) == codes


@each("value", [1, 2, 3, 7, 49, 2**31 - 1, 2**32, 2**32 + 1, 3**30, 2**62 + 1])
def test_division_by_multiplication_is_exact(value):
    _, multiplier, shift = divisor(value)
    last = (2**63 - 1) // value * value
    assert multiplier < 2**64
    for n in (0, value - 1, value, value + 1, last - 1, last, 2**63 - 1):
        assert 2 * n * multiplier >> 64 >> shift == n // value


def test_work_goes_to_the_device_of_x(emulated, monkeypatch):
    launch, current = emulated.launch, []

    def noted(*args, **options):
        current.append(current_device.get())
        launch(*args, **options)

    monkeypatch.setattr(emulated, "launch", noted)
    with on_device(1):
        x = emulated.put(np.ones((4, 6), np.float32)[:, ::2])
    y, stats = fastnorm.layer_norm(x, return_stats=True)
    assert current == [y.device.id] == [stats.rstd.device.id] == [1]
    assert current_device.get() == 0


def test_another_alignment_gets_other_kernels(emulated):
    memory = emulated.put(np.arange(68, dtype=np.float32))
    for start in (0, 1, 4):
        fastnorm.layer_norm(memory[start : start + 64])
        assert emulated.launched[-1].options.aligned == (start != 1)


@each("name", ["weight", "out", "mask"])
def test_arrays_on_different_devices_are_refused(name, emulated):
    x = np.ones((2, 3, 4), np.float32)
    host = {"weight": x[0, :, 0], "out": x, "mask": x > 0}[name]
    with on_device(1):
        other = emulated.put(host)
    for first, second, places in [
        (emulated.put(x), other, "GPU 1.*GPU 0"),
        (emulated.put(x), host, "the CPU.*GPU 0"),
        (x, other, "GPU 1.*the CPU"),
    ]:
        with pytest.raises(ValueError, match=f"{name} is on {places}"):
            fastnorm.instance_norm(first, **{name: second})
    assert emulated.launched == []


def test_a_kernel_that_fails_to_compile_leaves_everything_as_it_was(monkeypatch):
    device = Emulated("split")

    def all_but_the_last(variant):
        if variant.kernel == "normalize":
            raise RuntimeError("no compiler")
        return device.kernel_for(variant)

    x, mean, var = (device.put(np.ones(shape)) for shape in [(8, 3), 3, 3])
    with device.active(), monkeypatch.context() as patch:
        patch.setattr(compiler, "kernel_for", all_but_the_last)
        with pytest.raises(RuntimeError, match="no compiler"):
            fastnorm.batch_norm(x, running_mean=mean, running_var=var, training=True)
    assert device.launched == []


def test_a_missing_cupy_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "cupy", None)
    on_a_gpu = SimpleNamespace(__dlpack_device__=lambda: (2, 0))
    with pytest.raises(ImportError, match=r"need CuPy.*cuda12"):
        fastnorm.layer_norm(on_a_gpu)


@pytest.mark.usefixtures("uncached")
def test_a_missing_compiler_or_header_is_named(monkeypatch):
    pathfinder = pytest.importorskip("cuda.pathfinder")

    def not_found(name):
        raise pathfinder.DynamicLibNotFoundError(name)

    monkeypatch.setattr(pathfinder, "find_nvidia_header_directory", lambda name: None)
    with pytest.raises(ImportError, match=r"cuda_fp16\.h.*cuda12"):
        compiler.compiler_options()
    monkeypatch.setattr(pathfinder, "load_nvidia_dynamic_lib", not_found)
    with pytest.raises(ImportError, match=r"NVRTC.*cuda12"):
        compiler.compiler_options()


class CuPyOverHostMemory(RealCuPy):
    """Real `cupy.ndarray` objects, which need no driver until CuPy itself launches a kernel."""

    def __init__(self, tuning):
        super().__init__(tuning)
        self.emulated = Emulated(tuning)

    def allocate(self, size):
        memory, cuda = np.full(size, 0xFF, np.uint8), self.xp.cuda
        return cuda.MemoryPointer(cuda.UnownedMemory(memory.ctypes.data, size, memory, 0), 0)

    def upload(self, memory):
        start = self.allocate(memory.size)
        ctypes.memmove(start.ptr, memory.ctypes.data, memory.size)
        return start

    def download(self, start, size):
        return np.frombuffer(ctypes.string_at(start.ptr, size), np.uint8)

    def raw_module(self, *, code, options, name_expressions):
        """What the kernel is comes from the source and the name alone, as it does for CuPy."""
        constants = {k: int(v) for k, v in re.findall(r"(\w+) = (-?\d+)", code.split("\n")[0])}
        parts = [kind(*map(constants.get, kind._fields)) for kind in (Options, Layout)]

        def get_function(name):
            assert name in name_expressions
            kernel = self.emulated.kernel_for(Variant(*re.findall(r"\w+", name), *parts))
            kernel.local_size_bytes = 0
            return kernel

        return SimpleNamespace(get_function=get_function)


@pytest.fixture(params=["default", "split"])
def hosted(request, monkeypatch, uncached):
    cupy = pytest.importorskip("cupy")
    device = CuPyOverHostMemory(request.param)
    monkeypatch.setattr(cupy, "RawModule", device.raw_module)
    monkeypatch.setattr(cupy.cuda, "Device", nullcontext)
    with device.active(), cupy.cuda.using_allocator(device.allocate):
        yield device


@each("layout", LAYOUTS)
@each("norm", [*SIX_NORMS, "add_rms"])
@each("dtype", FLOATS)
def test_cupy_in_cupy_out(norm, layout, dtype, hosted):
    problem = make(norm, layout, dtype)
    fresh = problem.check(hosted, out="fresh")
    for out in ("fresh", "given", "in_place", "in_place"):
        problem.run(hosted, out).assert_same_bits(fresh)
    assert hosted.emulated.launched


@pytest.mark.usefixtures("uncached")
@pytest.mark.parametrize(("spills", "resident"), [([0], 4), ([8, 0], 3), ([64, 8, 8], 2)])
def test_a_kernel_that_spills_gets_more_registers(spills, resident, monkeypatch):
    cupy, sizes = pytest.importorskip("cupy"), iter(spills)

    def raw_module(*, code, **_):
        kernel = SimpleNamespace(code=code, local_size_bytes=next(sizes))
        return SimpleNamespace(get_function=lambda name: kernel)

    monkeypatch.setattr(cupy, "RawModule", raw_module)
    layout = Layout(128, *[1] * (len(Layout._fields) - 1))
    kernel = compiler.kernel_for(Variant("normalize", "float", Options(), layout))
    assert f"resident = {resident};" in kernel.code


@each("dtype", [*FLOATS, np.dtype(bool), np.dtype(np.uint16)])
def test_the_torch_device_moves_arrays_faithfully(dtype):
    pytest.importorskip("torch")
    device = RealTorch("cuda" if gpu_count() else "cpu")
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for form in (array.transpose(1, 2, 0), array[:, ::-1, ::2], array[:0], array[0, 0, 1, ...]):
        np.testing.assert_array_equal(device.get(device.put(form)), form, strict=True)
