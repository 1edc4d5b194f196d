"""The arrays of a case. Every library reads the same memory, through a view of its own kind.

The memory is NumPy's, which asks for huge pages, aligned to a cache line as the peers' own
allocators align theirs.
"""

from __future__ import annotations

import functools
import math

import numpy as np
import torch

from bench.case import Case

CACHE_LINE = 64
CACHE_PERIOD = 2**17  # Addresses this far apart share their sets in the first two levels.
INPUT_RANGE, OUTPUT_RANGE, INT8_STEPS = 4.0, 8.0, 127.5  # of a quantized case
# A prime, so that the repeats of the noise never line up with an axis.
NOISE_LENGTH = 1_000_003


class Inputs:
    """Unit noise around a different offset in each row or channel, and random parameters."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.dtype = getattr(torch, case.dtype)
        self.y_dtype = torch.float32 if case.is_integer else self.dtype
        self._random = torch.Generator().manual_seed(0)

        self.x = self.noise(self.dtype, seed=0)
        if not case.is_integer:
            kept = case.shape[:-1] if case.over_rows else case.shape[:2]
            self.x += self._uniform(*case.means, kept + (1,) * (len(case.shape) - len(kept)))
        if case.unit != 1:
            self.x[:, ::2] *= case.unit
        # The buffer of every contender that reuses its output.
        place = () if case.offset is None else (self.x.data_ptr() + case.offset, CACHE_PERIOD)
        self.out = self.empty(self.y_dtype, *place)
        self.residual = self.noise(self.dtype, seed=1) if case.residual else None
        self.mask = self._padding_mask() if case.masked else None

        shape = case.shape[:2] if case.per_sample else (case.features,)
        self.weight = None if case.op == "mvn" else self._uniform(0.5, 1.5, shape)
        self.bias = None if case.op in ("mvn", "rms") else self._uniform(-1, 1, shape)
        self.running_mean = self._uniform(-1, 1, (case.features,))
        self.running_var = self._uniform(0.5, 1.5, (case.features,))

    @functools.cached_property
    def dy(self) -> torch.Tensor:
        return self.noise(self.y_dtype, seed=2)

    @property
    def step(self) -> float:
        """What one level of a quantized input stands for."""
        return INPUT_RANGE / INT8_STEPS / (1 if self.dtype.is_signed else 2)

    def empty(self, dtype: torch.dtype, address: int = 0, period: int = CACHE_LINE) -> torch.Tensor:
        """An array with the case's shape and order in memory, at `address` modulo `period`."""
        case = self.case
        size = math.prod(case.shape) * dtype.itemsize
        memory = np.empty(size + period, np.uint8)
        start = (address - memory.ctypes.data) % period
        flat = torch.from_numpy(memory[start : start + size]).view(dtype)
        return flat.view([case.shape[axis] for axis in case.order]).permute(case.inverse_order)

    def noise(self, dtype: torch.dtype, seed: int) -> torch.Tensor:
        tensor = self.empty(dtype)
        flat = self.in_memory_order(tensor).view(-1)
        noise = _unit_noise(seed)[: len(flat)]
        if not dtype.is_floating_point:
            noise = (noise * 25).clamp(-100, 100) + (0 if dtype.is_signed else 100)
        noise = noise.to(dtype)
        for piece in flat.split(NOISE_LENGTH):
            piece.copy_(noise[: len(piece)])
        return tensor

    def in_memory_order(self, tensor: torch.Tensor) -> torch.Tensor:
        """A contiguous view of an array of the case."""
        return tensor.permute(self.case.order)

    def _uniform(self, low: float, high: float, shape: tuple[int, ...]) -> torch.Tensor:
        return torch.empty(shape).uniform_(low, high, generator=self._random).to(self.y_dtype)

    def _padding_mask(self) -> torch.Tensor:
        """Each line of the last axis is valid up to a random length, the same in all channels."""
        samples, _, *lines, length = self.case.shape
        valid = torch.randint(
            length // 2, length + 1, (samples, 1, *lines, 1), generator=self._random
        )
        return torch.arange(length) < valid


def to_numpy(tensor: torch.Tensor | None) -> np.ndarray | None:
    """A view of the same memory."""
    if tensor is None:
        return None
    if tensor.dtype == torch.bfloat16:
        import ml_dtypes  # here, since the gpu suite does without it

        return tensor.view(torch.int16).numpy().view(ml_dtypes.bfloat16)
    return tensor.numpy()


def to_torch(array: np.ndarray | torch.Tensor) -> torch.Tensor:
    """A view of the same memory."""
    if isinstance(array, torch.Tensor):
        return array.detach()
    if array.dtype.name == "bfloat16":
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


@functools.cache
def _unit_noise(seed: int) -> torch.Tensor:
    return torch.from_numpy(np.random.default_rng(seed).standard_normal(NOISE_LENGTH, np.float32))
