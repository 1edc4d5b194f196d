"""oneDNN 3's norm primitives, through its C API, with every array bound in advance.

It is optional: docs/performance.md says how to install it. A case that oneDNN has only reference
code for is left out. Its parameters and statistics are float32 whatever the input's type, and its
batch norm keeps no running statistics.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterator
from ctypes import byref, c_char_p, c_float, c_int, c_int64, c_size_t, c_void_p

import torch

from bench.inputs import Inputs
from bench.libraries import Form
from bench.timing import Call

# The constants of dnnl_types.h.
TYPES = {torch.float16: 1, torch.bfloat16: 2, torch.float32: 3}
TRAINING, INFERENCE, BACKWARD = 64, 96, 128
GLOBAL_STATS, SCALE, SHIFT, RMS = 0x1, 0x2, 0x4, 0x20
X, Y, MEAN, VAR, WEIGHT, BIAS, DX, DY, DWEIGHT, DBIAS = 1, 17, 49, 50, 51, 52, 129, 145, 255, 256
CPU, IN_ORDER, UNIMPLEMENTED = 1, 1, 3
IMPLEMENTATION_NAME, ARGUMENT_LAYOUT = 8, 255

PRIMITIVES = {"rms": "layer", "instance": "group", "mvn": "group", "inference": "batch"}
FLAGS = {"rms": SCALE | RMS, "mvn": 0, "inference": SCALE | SHIFT | GLOBAL_STATS}


class _Argument(ctypes.Structure):
    _fields_ = (("role", c_int), ("memory", c_void_p))


@functools.cache
def library() -> ctypes.CDLL:
    """Raises OSError if oneDNN is not on the loader's path."""
    dnnl = ctypes.CDLL("libdnnl.so.3")
    dnnl.dnnl_primitive_desc_query_md.restype = c_void_p
    dnnl.dnnl_version.restype = ctypes.POINTER(c_int * 3)
    return dnnl


def version() -> str:
    return ".".join(map(str, library().dnnl_version().contents))


def forms(inputs: Inputs) -> Iterator[Form]:
    try:
        yield Form("primitive", _Norm(inputs, training=False).forward, inputs.out)
    except NotImplementedError:
        return


def forward_backward_forms(inputs: Inputs) -> Iterator[Form]:
    try:
        norm = _Norm(inputs, training=True)
        forward, backward = norm.forward, norm.bind_backward()
    except NotImplementedError:
        return
    yield Form("primitives", lambda: (forward(), backward()), norm.arrays[DX])


class _Norm:
    """One case's primitives. They share `arrays`, which each call keeps alive."""

    def __init__(self, inputs: Inputs, training: bool) -> None:
        case = self.case = inputs.case
        if inputs.dtype not in TYPES:
            raise NotImplementedError
        self.inputs, self.kind = inputs, PRIMITIVES.get(case.op, case.op)
        self.layout = _create(
            "memory_desc_create_with_strides",
            inputs.x.ndim,
            (c_int64 * 12)(*inputs.x.shape),
            TYPES[inputs.dtype],
            (c_int64 * 12)(*inputs.x.stride()),
        )
        groups = case.groups if case.op == "group" else case.features
        statistics = case.shape[0] * groups if self.kind == "group" else case.shape[0]
        self.arrays = {X: inputs.x, Y: inputs.out}
        for role, given in ((MEAN, inputs.running_mean), (VAR, inputs.running_var)):
            own = given.to(torch.float32, copy=True)
            self.arrays[role] = own if self.kind == "batch" else torch.empty(statistics)
        for role, parameter in ((WEIGHT, inputs.weight), (BIAS, inputs.bias)):
            if parameter is not None:
                self.arrays[role] = parameter.float()

        # A layer norm's None leaves the layout of its statistics to oneDNN.
        own_option = {"layer": [None], "group": [c_int64(groups)], "batch": []}[self.kind]
        self.options = [*own_option, c_float(case.eps), FLAGS.get(case.op, SCALE | SHIFT)]
        purpose = TRAINING if training or case.op == "batch" else INFERENCE
        self.plan = self._plan("forward", purpose, self.layout, self.layout, *self.options)
        self.forward = self._bind(self.plan)

    def bind_backward(self) -> Call:
        self.arrays |= {DY: self.inputs.dy, DX: self.inputs.empty(self.inputs.dtype)}
        self.arrays |= {role: torch.empty(self.case.features) for role in (DWEIGHT, DBIAS)}
        layouts = [self.layout] * 3
        return self._bind(self._plan("backward", BACKWARD, *layouts, *self.options, self.plan))

    def _plan(self, direction: str, *arguments: object) -> c_void_p:
        name = f"{self.kind}_normalization_{direction}_primitive_desc_create"
        plan, implementation = _create(name, _engine(), *arguments, None), c_char_p()
        library().dnnl_primitive_desc_query(plan, IMPLEMENTATION_NAME, 0, byref(implementation))
        if implementation.value.startswith(b"ref"):
            raise NotImplementedError
        return plan

    def _bind(self, plan: c_void_p) -> Call:
        dnnl, bound = library(), []
        for role, array in self.arrays.items():
            layout = c_void_p(dnnl.dnnl_primitive_desc_query_md(plan, ARGUMENT_LAYOUT, role))
            if dnnl.dnnl_memory_desc_get_size(layout):
                memory = _create("memory_create", layout, _engine(), c_void_p(array.data_ptr()))
                bound.append(_Argument(role, memory))
        call = functools.partial(
            dnnl.dnnl_primitive_execute,
            _create("primitive_create", plan),
            _create("stream_create", _engine(), IN_ORDER),
            len(bound),
            (_Argument * len(bound))(*bound),
        )
        call.arrays = self.arrays
        return call


@functools.cache
def _engine() -> c_void_p:
    return _create("engine_create", CPU, c_size_t(0))


def _create(function: str, *arguments: object) -> c_void_p:
    handle = c_void_p()
    status = getattr(library(), f"dnnl_{function}")(byref(handle), *arguments)
    if status:
        error = NotImplementedError if status == UNIMPLEMENTED else RuntimeError
        raise error(f"dnnl_{function} returned {status}")
    return handle
