"""The way from a public function to a launch, through the real CuPy."""

import re
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest

import fastnorm
from fastnorm import _codes
from fastnorm._arrays.ndarrays import CuPy
from fastnorm._gpu import backend, compiler
from fastnorm._gpu.compiler import load
from fastnorm._gpu.disk_cache import kept_on_disk
from tests.gpu.devices import Emulated, RealTorch, gpu_count, in_native_order
from tests.gpu.emulator import driver
from tests.gpu.nvrtc import Compiled
from tests.support.inputs import F16, FLOATS
from tests.support.problems import each, make

SQUARE = "template <class T> __global__ void square(T* x) { *x *= *x; }"


@pytest.fixture
def cupy(emulated):
    return emulated.xp


@pytest.fixture
def uncached():
    """For a test that changes what the compiler finds."""
    compiler.compiler_options.cache_clear()
    with mock.patch.dict(backend.functions, clear=True):
        yield
    compiler.compiler_options.cache_clear()


def test_the_kernels_know_the_call_in_the_same_order():
    declared = (Path(__file__).parents[2] / "fastnorm/_call.pxd").read_text()
    declared = re.search(r"struct Call:(.*?)\ncdef", re.sub(" *#.*", "", declared), re.DOTALL)[1]
    body = re.search(r"struct Call \{(.*?)\};", compiler.kernel_source(), re.DOTALL)[1]
    assert re.findall(r"([a-z_]+)[,;\[]", body) == re.findall(r"(\w+)(?:,|$)", declared, re.M)


@each("name", ["DType", "Activation", "Scaling"])
def test_the_kernels_know_the_same_codes(name):
    body = re.search(rf"enum {name} \{{(.*?)\}};", compiler.kernel_source(), re.DOTALL)[1]
    written = re.sub("IDENTITY|UNSCALED", "NONE", body.replace("ABSENT = -1,", ""))
    codes = {code.value: code.name for code in getattr(_codes, name)}
    assert dict(enumerate(re.findall(r"\w+", written))) == codes


@each("value", [1, 2, 3, 7, 49, 2**31 - 1, 2**32, 2**32 + 1, 3**30, 2**62 + 1])
def test_division_by_multiplication_is_exact(value):
    _, multiplier, shift = backend.divisor(value).values()
    last = (2**63 - 1) // value * value
    assert multiplier < 2**64
    for n in (0, value - 1, value, value + 1, last - 1, last, 2**63 - 1):
        assert 2 * n * multiplier >> 64 >> shift == n // value


def test_work_goes_to_the_device_of_x(emulated, cupy):
    with cupy.cuda.Device(1):
        x = emulated.put(np.ones((4, 6), np.float32)[:, ::2])
    y, stats = fastnorm.layer_norm(x, return_stats=True)
    assert [made.device for made in emulated.launched] == [y.device.id] == [1]
    assert (stats.rstd.device.id, cupy.cuda.Device().id) == (1, 0)


def test_a_thread_that_is_new_to_cuda_gets_a_context(emulated):
    x = emulated.put(np.float32([1, 3]))
    with ThreadPoolExecutor(1) as pool:
        y = pool.submit(fastnorm.layer_norm, x, eps=0).result()
    assert emulated.get(y).tolist() == [-1, 1]


def test_work_and_scratch_follow_the_current_stream(cupy):
    """CuPy's pool keeps each stream's memory apart, so scratch is reused only in order."""
    device, pool, stream = Emulated("split"), cupy.cuda.MemoryPool(), cupy.cuda.Stream()
    with device.active(), cupy.cuda.using_allocator(pool.malloc), stream:
        make("group", "last").check(device, out="fresh")
    assert {made.stream for made in device.launched} == {stream.ptr}
    assert pool.n_free_blocks() > 0
    pool.free_all_blocks(stream)
    assert pool.total_bytes() == 0


@pytest.fixture
def torch_on_cuda(cupy, monkeypatch):
    """The library of tensors, over a torch whose stream is 77 and which leaves GPU 0 alone."""
    torch = pytest.importorskip("torch")
    from fastnorm._arrays.tensors import Torch

    @contextmanager
    def guard(device):
        with mock.patch.object(driver.thread, "device", device):
            yield

    stream = SimpleNamespace(__cuda_stream__=lambda: (0, 77))
    monkeypatch.setattr(torch.cuda, "device", guard)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: stream)
    return Torch()


def test_a_tensor_on_another_gpu_does_not_open_the_first(torch_on_cuda, cupy):
    driver.entered.clear()
    with torch_on_cuda.activate(1):
        assert (cupy.cuda.Device().id, cupy.cuda.get_current_stream().ptr) == (1, 77)
    assert 0 not in driver.entered


def test_a_tensor_leaves_the_stream_that_cupy_uses(torch_on_cuda, cupy):
    stream = cupy.cuda.Stream().use()
    try:
        with torch_on_cuda.activate(0):
            assert cupy.cuda.get_current_stream().ptr == 77
        assert cupy.cuda.get_current_stream() is stream
    finally:
        cupy.cuda.Stream.null.use()


def test_a_foreign_array_waits_on_the_stream_of_x(torch_on_cuda, emulated, monkeypatch):
    x, weight = emulated.put(np.float32([1, 3])), emulated.put(np.float32([2, 5]))
    monkeypatch.setattr(CuPy, "activate", torch_on_cuda.activate)
    export = mock.Mock(wraps=weight.__dlpack__)
    foreign = SimpleNamespace(__dlpack__=export, __dlpack_device__=weight.__dlpack_device__)
    assert emulated.get(fastnorm.layer_norm(x, foreign, eps=0)).tolist() == [-2, 5]
    assert export.call_args.kwargs["stream"] == 77


def test_torch_keeps_its_own_error_for_a_full_gpu(torch_on_cuda, monkeypatch):
    torch = torch_on_cuda.xp
    monkeypatch.setattr(torch, "empty_strided", mock.Mock(side_effect=torch.OutOfMemoryError))
    with pytest.raises(torch.OutOfMemoryError):
        torch_on_cuda.empty((8,), (1,), _codes.DType.FLOAT32, 0)


def test_another_alignment_gets_other_kernels(emulated):
    memory = emulated.put(np.arange(68, dtype=np.float32))
    for start in (0, 1, 4):
        fastnorm.layer_norm(memory[start : start + 64])
        assert emulated.launched[-1].kernel.aligned == (start != 1)


@each("name", ["weight", "out", "mask"])
def test_arrays_on_different_devices_are_refused(name, emulated):
    x = np.ones((2, 3, 4), np.float32)
    host = {"weight": x[0, :, 0], "out": x, "mask": x > 0}[name]
    with emulated.xp.cuda.Device(1):
        other = emulated.put(host)
    for first, second, places in [
        (emulated.put(x), other, "GPU 1.*GPU 0"),
        (emulated.put(x), host, "the CPU.*GPU 0"),
        (x, other, "GPU 1.*the CPU"),
    ]:
        with pytest.raises(ValueError, match=f"{name} is on {places}"):
            fastnorm.instance_norm(first, **{name: second})
    assert emulated.launched == []


SWAPPED_ARGUMENTS = {
    "x": lambda plain, swapped: fastnorm.layer_norm(swapped),
    "weight": lambda plain, swapped: fastnorm.rms_norm(plain, swapped[0]),
    "out": lambda plain, swapped: fastnorm.layer_norm(plain, out=swapped),
    "running_var": lambda plain, swapped: fastnorm.batch_norm(
        plain, running_mean=plain[0], running_var=swapped[0]
    ),
    "moments": lambda plain, swapped: fastnorm.moments(swapped, axis=0),
    "zscore": lambda plain, swapped: fastnorm.zscore(swapped),
    "standardize": lambda plain, swapped: fastnorm.standardize(swapped, 0, 1),
    "mean": lambda plain, swapped: fastnorm.standardize(plain, swapped, 1),
    "std": lambda plain, swapped: fastnorm.unstandardize(plain, 0, swapped),
}


@each("argument", SWAPPED_ARGUMENTS)
def test_a_byte_swapped_cupy_array_is_refused(argument, emulated):
    plain, swapped = (driver.on_device(np.ones((2, 3), f"{order}f4")) for order in "=>")
    with pytest.raises(TypeError, match=r"byte-swapped CuPy array \(>f4\)"):
        SWAPPED_ARGUMENTS[argument](plain, swapped)
    assert emulated.launched == []


@pytest.mark.usefixtures("uncached", "emulated")
def test_a_kernel_that_fails_to_compile_leaves_everything_as_it_was():
    def all_but_the_last(name, constants):
        if name.startswith("normalize"):
            raise RuntimeError("no compiler")
        return driver.Kernel(name, constants)

    device = Emulated("split")
    x, mean, var = (device.put(np.ones(shape)) for shape in [(8, 3), 3, 3])
    with (
        device.active(),
        mock.patch.object(compiler, "load", all_but_the_last),
        pytest.raises(RuntimeError, match="no compiler"),
    ):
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


@pytest.mark.usefixtures("uncached")
def test_cupy_compiles_loads_and_launches(emulated, monkeypatch):
    """The emulator then runs the source of what was loaded."""

    def load_and_tell_the_double(name, constants):
        function = load(name, constants)
        driver.kernels[function.ptr] = driver.Kernel(name, constants)
        return function

    monkeypatch.setenv("CUPY_CACHE_IN_MEMORY", "1")
    with mock.patch.object(compiler, "load", load_and_tell_the_double):
        make("layer", "last", F16).check(emulated)
    assert {type(f) for f in backend.functions.values()} == {emulated.xp.cuda.Function}


@pytest.mark.usefixtures("cupy")
def test_what_a_device_is_given_keeps_subnormals(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    symbol, code = compiler.machine_code(SQUARE, "square<float>")
    assert symbol == "_Z6squareIfEvPT_"
    assert re.findall(r"FMUL\S*", Compiled(code).listing) == ["FMUL"]  # and not FMUL.FTZ
    assert compiler.machine_code(SQUARE, "square<float>") == (symbol, code)  # from the disk


def test_each_gpu_gets_code_that_it_can_load(cupy, tmp_path, monkeypatch):
    """Machine code serves one generation. The driver compiles PTX for any later one."""
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(cupy.cuda.nvrtc, "getSupportedArchs", lambda: (75, 80, 90))

    def code_for(gpu):
        monkeypatch.setattr(cupy.cuda, "Device", lambda: SimpleNamespace(compute_capability=gpu))
        return compiler.machine_code(SQUARE, "square<float>")[1]

    for known in ("75", "90"):
        assert f"-arch sm_{known}".encode() in code_for(known)
    for unknown, older in [("86", 80), ("120", 90)]:
        ptx = code_for(unknown).decode()
        assert f".target sm_{older}" in ptx
        assert re.findall(r"mul\S*", ptx) == ["mul.rn.f32"]  # It may neither fuse nor flush.
    with pytest.raises(RuntimeError, match=r"sm_70.*starts at sm_75.*cuda12"):
        code_for("70")


@pytest.mark.usefixtures("cupy")
def test_a_failed_compilation_gives_its_log_and_keeps_nothing(tmp_path, monkeypatch):
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path))
    with pytest.raises(RuntimeError, match=r'square<float> did not compile.*"y" is undefined'):
        compiler.machine_code(SQUARE.replace("*x;", "*y;"), "square<float>")
    assert not any(tmp_path.iterdir())


def test_a_kernel_is_compiled_once_unless_its_file_is_damaged(tmp_path, monkeypatch):
    monkeypatch.delenv("CUPY_CACHE_IN_MEMORY", raising=False)
    monkeypatch.setenv("CUPY_CACHE_DIR", str(tmp_path / "new"))
    make_it = mock.Mock(return_value=b"code")
    assert [kept_on_disk("a", make_it), kept_on_disk("a", make_it)] == [b"code"] * 2
    assert make_it.call_count == 1
    (file,) = (tmp_path / "new").iterdir()
    for damaged in (b"", file.read_bytes()[:-1]):
        file.write_bytes(damaged)
        assert kept_on_disk("a", make_it) == b"code"
    assert kept_on_disk("b", lambda: b"other") == b"other"
    monkeypatch.setenv("CUPY_CACHE_DIR", str(file / "cannot be made"))
    assert kept_on_disk("a", make_it) == b"code"
    assert make_it.call_count == 4


@pytest.mark.parametrize(("spills", "resident"), [([0], 4), ([8, 0], 3), ([64, 8, 8], 2)])
def test_a_kernel_that_spills_gets_more_registers(spills, resident, cupy, monkeypatch):
    machine_code = mock.Mock(return_value=("symbol", b"code"))
    monkeypatch.setattr(compiler, "machine_code", machine_code)
    monkeypatch.setattr(cupy.cuda.driver, "funcGetAttribute", mock.Mock(side_effect=spills))
    load("normalize<float>", {"threads": 128})
    assert f"resident = {resident};" in machine_code.call_args.args[0]


@each("dtype", [*FLOATS, np.dtype(bool), np.dtype(np.uint16), np.dtype(">f4")])
def test_the_torch_device_moves_arrays_faithfully(dtype):
    pytest.importorskip("torch")
    device = RealTorch("cuda" if gpu_count() else "cpu")
    array = np.arange(24).reshape(2, 3, 4).astype(dtype)
    for form in (array.transpose(1, 2, 0), array[:, ::-1, ::2], array[:0], array[0, 0, 1, ...]):
        moved = device.get(device.put(form))
        np.testing.assert_array_equal(moved, in_native_order(form), strict=True)


def test_a_uint64_tensor_needs_no_bitwise_operator_of_its_own(monkeypatch):
    torch = pytest.importorskip("torch")

    def signed_only(operator):
        def apply(tensor, other):
            assert tensor.dtype != torch.uint64
            return operator(tensor, other)

        return apply

    for name in ("__and__", "__xor__"):
        monkeypatch.setattr(torch.Tensor, name, signed_only(getattr(torch.Tensor, name)))
    x = torch.tensor([2**64 - 1, 2**64 - 3], dtype=torch.uint64)
    assert fastnorm.zscore(x).tolist() == [1, -1]
