"""What only a device can show: streams, graphs, DLPack and a second GPU."""

import numpy as np
import pytest

import fastnorm
from tests.gpu.devices import RealCuPy, RealTorch, gpu_count
from tests.gpu.test_regimes import REGIMES, problem_of
from tests.support.bounds import assert_same_bits
from tests.support.inputs import F32
from tests.support.problems import each

pytestmark = pytest.mark.skipif(not gpu_count(), reason="needs a GPU")
each_regime = each("regime", REGIMES)
LONG_WAIT = 200_000_000  # clock cycles: far longer than it takes to queue a step
SPIN = """extern "C" __global__ void spin(long long cycles) {
    for (const long long start = clock64(); clock64() - start < cycles;) {}
}"""


@pytest.fixture
def cupy():
    return pytest.importorskip("cupy")


@pytest.fixture
def torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("needs a build of torch for CUDA")
    return torch


class Step:
    """Forward and backward on arrays that stay put. It has run once, and x is then spoiled."""

    def __init__(self, regime, device):
        problem, self.device = problem_of(regime, F32), device
        inputs, positional, options = problem.arguments()
        self.function = problem.function
        self.options = {name: options[name] for name in options.keys() & {"axis"}}
        self.inputs = [device.put(array) for array in inputs]
        self.rest = [device.put(p) if isinstance(p, np.ndarray) else p for p in positional]
        self.dy, self.true_x = device.put(problem.dy), device.put(problem.x)
        self.expected = self.fetch(self.run())
        self.inputs[0][...] = np.nan

    def restore_x(self):
        self.inputs[0][...] = self.true_x

    def run(self):
        forward, backward = (getattr(fastnorm, self.function + end) for end in ("", "_backward"))
        y, *total, stats = forward(*self.inputs, *self.rest, **self.options, return_stats=True)
        saved = [None, *total] if total else self.inputs
        grads = backward(self.dy, *saved, stats, *self.rest, **self.options)
        return [y, *(grad for grad in grads if grad is not None)]

    def fetch(self, results):
        return [self.device.get(result) for result in results]

    def check(self, results):
        for actual, expected in zip(self.fetch(results), self.expected, strict=True):
            assert_same_bits(actual, expected)


@each_regime
def test_a_side_stream_of_cupy(regime, cupy):
    """Work on any other stream would run at once, and read x before it is restored."""
    step, stream = Step(regime, RealCuPy()), cupy.cuda.Stream(non_blocking=True)
    cupy.cuda.Device().synchronize()
    with stream:
        cupy.RawKernel(SPIN, "spin")((1,), (1,), (np.int64(LONG_WAIT),))
        step.restore_x()
        results = step.run()
    stream.synchronize()
    step.check(results)


@each_regime
def test_a_side_stream_of_torch(regime, torch):
    step, stream = Step(regime, RealTorch()), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        torch.cuda._sleep(LONG_WAIT)
        step.restore_x()
        results = step.run()
    stream.synchronize()
    step.check(results)


@each_regime
def test_a_graph_of_cupy(regime, cupy):
    """The capture fails if anything waits for the device, and replay sees the new x."""
    step, stream = Step(regime, RealCuPy()), cupy.cuda.Stream(non_blocking=True)
    pool = cupy.cuda.MemoryPool()  # keeps the graph's scratch from other users
    with stream, cupy.cuda.using_allocator(pool.malloc):
        stream.begin_capture()
        results = step.run()
        graph = stream.end_capture()
    step.restore_x()
    for _ in range(2):
        graph.launch()
        step.check(results)
        results[0][...] = np.nan


@each_regime
def test_a_graph_of_torch(regime, torch):
    step, graph = Step(regime, RealTorch()), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = step.run()
    step.restore_x()
    for _ in range(2):
        graph.replay()
        step.check(results)
        results[0][...] = np.nan


@each_regime
def test_each_regime_on_the_device(regime, cupy):
    with cupy.cuda.using_allocator(None):  # The pool's spare room would hide an overrun.
        problem_of(regime, F32).check(RealCuPy(), out="fresh")


def test_another_producer_of_dlpack_gives_cupy(cupy):
    x = cupy.arange(12, dtype=F32).reshape(3, 4)

    class Foreign:
        __dlpack__, __dlpack_device__ = x.__dlpack__, x.__dlpack_device__

    y = fastnorm.layer_norm(Foreign())
    assert isinstance(y, cupy.ndarray)
    assert_same_bits(y.get(), fastnorm.layer_norm(x).get())


def test_a_torch_module_trains_as_torchs_own(torch):
    from fastnorm.torch import GroupNorm

    x = torch.randn(4, 64, 32, 32, device="cuda", requires_grad=True)
    dy, results = torch.randn_like(x), []
    for module in (GroupNorm(8, 64).cuda(), torch.nn.GroupNorm(8, 64).cuda()):
        y = module(x)
        results.append([y, *torch.autograd.grad(y, [x, *module.parameters()], dy)])
    torch.testing.assert_close(*results, rtol=1e-4, atol=1e-3)


@pytest.mark.skipif(gpu_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_current(cupy):
    here = cupy.arange(12, dtype=F32).reshape(3, 4)
    with cupy.cuda.Device(1):
        there = cupy.asarray(here.get())
    y = fastnorm.layer_norm(there)
    assert (y.device.id, cupy.cuda.Device().id) == (1, 0)
    assert_same_bits(y.get(), fastnorm.layer_norm(here).get())
    with pytest.raises(ValueError, match="weight is on GPU 0, but must be on GPU 1"):
        fastnorm.layer_norm(there, here[0])
