"""PyTorch tensors. Imported only once the caller has passed one."""

from __future__ import annotations

import math
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch._C import _is_torch_function_mode_enabled, _is_tracing, _len_torch_dispatch_stack
from torch.autograd import forward_ad

from fastnorm._arrays.base import CPU, Description, Library, Shape, type_name
from fastnorm._arrays.ndarrays import import_cupy
from fastnorm._arrays.outputs import HUGE_BYTES, ask_for_huge_pages
from fastnorm._codes import DType

TYPES = {dtype: getattr(torch, type_name(dtype), None) for dtype in DType}
HOST = torch.device("cpu")
ADVICE = "under tracing, forward mode and torch.func, use fastnorm.torch"


class Torch(Library):
    xp = torch
    signs_of_tracing = (_is_tracing, _len_torch_dispatch_stack, _is_torch_function_mode_enabled)

    def describe(self, obj: torch.Tensor, name: str) -> Description:
        """For a tensor that is anything but ordinary."""
        if obj.requires_grad and torch.is_grad_enabled():
            raise ValueError(
                f"{name} requires a gradient, which this function would not record: "
                f"use fastnorm.torch, or pass {name}.detach()"
            )
        if not (obj.is_cpu or obj.is_cuda):
            raise ValueError(f"{name} is on the {obj.device} device, but must be on CPU or CUDA")
        if obj.layout != torch.strided or obj.is_nested:
            raise TypeError(f"{name} is a sparse or nested tensor, but must be an ordinary one")
        pointer = self.address(obj, name)
        if forward_ad.unpack_dual(obj).tangent is not None:  # type: ignore[no-untyped-call]
            raise TypeError(f"{name} has a tangent, which this function would drop: {ADVICE}")
        spelling = str(obj.dtype).removeprefix("torch.")
        strides = tuple(stride * obj.element_size() for stride in obj.stride())
        plain = not obj.is_neg()
        return Description(spelling, tuple(obj.shape), strides, pointer, obj.get_device(), plain)

    def address(self, obj: Any, name: str = "the result") -> int:
        try:
            pointer: int = obj.data_ptr()
            # A freed storage has no size either. That of a wrapper or a tracer's tensor has.
            if pointer or not (obj.numel() and obj.untyped_storage().nbytes()):
                return pointer
        except RuntimeError:
            pass
        raise TypeError(f"{name} is a {type(obj).__name__} with no memory of its own: {ADVICE}")

    def refuse_tracers(self, name: str) -> None:
        """A trace would record the allocation of the result, and miss the kernel that fills it."""
        from torch.fx.experimental.proxy_tensor import get_proxy_mode  # It is slow to import.

        if _is_tracing() or get_proxy_mode() is not None:
            raise TypeError(f"{name} is being traced, and the trace would miss this call: {ADVICE}")

    def empty(self, shape: Shape, strides: Shape, dtype: DType, device: int) -> Any:
        element: Any = TYPES[dtype]
        if device != CPU:
            return torch.empty_strided(shape, strides, dtype=element, device=f"cuda:{device}")
        try:
            tensor = torch.empty_strided(shape, strides, dtype=element, device=HOST)
        except RuntimeError as error:
            raise MemoryError(str(error)) from error
        if (size := math.prod(shape) * element.itemsize) >= HUGE_BYTES:
            ask_for_huge_pages(self.address(tensor), size)
        return tensor

    def cast(self, obj: Any, dtype: DType) -> Any:
        return obj.to(TYPES[dtype])

    def upload(self, values: Any, device: int) -> Any:
        return torch.as_tensor(values, device=f"cuda:{device}")

    def download(self, obj: Any) -> Any:
        return obj.numpy(force=True)

    def assign(self, obj: Any, values: Any) -> None:
        with torch.inference_mode():  # Outside it, torch will not write to a tensor made in it.
            obj[...] = values

    def activate(self, device: int) -> AbstractContextManager[Any]:
        return super().activate(device) if device == CPU else on_current_stream(device)

    def stream(self, device: int) -> int:
        handle: int = torch._C._cuda_getCurrentRawStream(device)
        return handle

    def note_write(self, obj: Any) -> None:
        torch.autograd.graph.increment_version(obj)


@contextmanager
def on_current_stream(device: int) -> Iterator[None]:
    """CuPy's own contexts would, on leaving, open the previous GPU and forget a `stream.use()`."""
    cuda = import_cupy().cuda
    with torch.cuda.device(device):
        previous = cuda.get_current_stream()
        cuda.Stream.from_external(torch.cuda.current_stream(device)).use()
        try:
            yield
        finally:
            previous.use()
