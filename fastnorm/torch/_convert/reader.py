"""Reads the code that a library's `forward` runs, to find everything that could change its path.

Samples cannot show a branch that they did not take. So a function may read only its arguments,
other functions, torch's arithmetic, and the layer's tensors, children and plain settings, and may
store nothing. Each function is read as it is entered, before it has done anything.
"""

from __future__ import annotations

import builtins
import dis
import math
import re
from collections.abc import Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

import torch
from torch import nn

from fastnorm.torch._internals import is_scripting

ARITHMETIC = re.compile(
    r"_*[ri]?(add|sub|mul|div|truediv|neg|pow|square|sqrt|reciprocal|addcmul|mean|sum|var|std"
    r"|var_mean|(layer|rms|group|batch)_norm|to|type|type_as|float|double|half|bfloat16|clone"
    r"|contiguous|is_contiguous|unsqueeze|permute|transpose|movedim|expand_as|dim|ndim|dtype"
    r"|device|is_floating_point|assert)_*"
)
# These could fit one size of input and not another, so they are for the layer's own tensors.
RESHAPING = re.compile(r"_*(view|reshape|(un)?flatten|squeeze|expand|getitem|numel|len)_*")
_HARMLESS = (
    *(abs, bool, float, int, len, list, max, min, range, super, tuple),
    *(torch.finfo, torch.promote_types, is_scripting),
)
_STORES = re.compile(r"(STORE|DELETE)_(ATTR|GLOBAL|SUBSCR|SLICE)")
_ESCAPES = re.compile(r"IMPORT_NAME|PUSH_EXC_INFO|SETUP_(FINALLY|WITH)")
_ATTRIBUTES = ("LOAD_ATTR", "LOAD_METHOD", "LOAD_SUPER_ATTR")


class Unknown(Exception):
    """Says why a layer is left as it is."""


def is_setting(value: Any) -> bool:
    """Whether a value can change only by being replaced."""
    if type(value) in (tuple, torch.Size):
        return all(map(is_setting, value))
    return value is None or isinstance(value, (bool, int, float, str, torch.dtype))


class Reader:
    """Gathers `guards`, which are (owner, name, value), and the names of the layer's `settings`."""

    def __init__(self, cls: type) -> None:
        self.cls = cls
        self.guards: dict[tuple[int, str], tuple[Any, str, Any]] = {}
        self.settings: set[str] = set()
        self._unread: dict[int, set[FunctionType]] = {}  # by the id of their code
        self._seen: set[FunctionType] = set()
        for base in cls.__mro__:
            for value in () if base is nn.Module else vars(base).values():
                self._reach(value)
        self._read_attribute("forward", {})

    def watch(self, own: dict[str, Any], frame: FrameType, event: str, _: Any) -> None:
        """A profile function, once it is given the `__dict__` of the layer that is running."""
        if event == "call":
            for function in list(self._unread.get(id(frame.f_code), ())):
                self._read(function, own)
            self._unread.pop(id(frame.f_code), None)

    def _reach(self, value: Any) -> bool:
        """Note a function or method, to be read if it is called. False if it is neither."""
        if isinstance(value, property):
            value = value.fget
        elif isinstance(value, (staticmethod, classmethod)):
            value = value.__func__
        if isinstance(value, FunctionType) and value not in self._seen:
            self._seen.add(value)
            self._unread.setdefault(id(value.__code__), set()).add(value)
        return isinstance(value, FunctionType)

    def _guard(self, owner: Any, name: str) -> Any:
        value = owner.get(name) if type(owner) is dict else getattr(owner, name, None)
        self.guards[id(owner), name] = owner, name, value
        return value

    def _read(self, function: FunctionType, own: dict[str, Any]) -> None:
        defaults = (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values())
        if not is_setting(defaults):
            raise Unknown(f"its forward calls {function.__name__}, whose defaults may change")
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
        for code in _with_nested(function.__code__):
            steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
            for place, step in enumerate(steps):
                action, name = step.opname, step.argval
                if _STORES.fullmatch(action) or (action == "STORE_DEREF" and name in cells):
                    raise Unknown("its forward stores something")
                if _ESCAPES.fullmatch(action):
                    raise Unknown("its forward has an import, a try or a with")
                if action in _ATTRIBUTES:
                    self._read_attribute(name, own)
                elif action == "LOAD_DEREF" and name in cells:
                    if not is_setting(value := self._guard(cells[name], "cell_contents")):
                        self._admit(value, name, steps[place + 1 :])
                elif action == "LOAD_GLOBAL" and name in function.__globals__:
                    self._admit(self._guard(function.__globals__, name), name, steps[place + 1 :])
                elif action == "LOAD_GLOBAL":
                    self._admit(getattr(builtins, name, None), name, steps[place + 1 :])

    def _admit(self, value: Any, name: str, following: list[dis.Instruction]) -> None:
        """A global, and the attributes that are taken of it, as in `torch.nn.functional.relu`."""
        for step in following:
            if step.opname not in _ATTRIBUTES[:2] or not isinstance(
                value, (ModuleType, type, FunctionType)
            ):
                break
            value, name = self._guard(value, step.argval), f"{name}.{step.argval}"
        if not self._is_pure(value):
            raise Unknown(f"its forward reads {name}")

    def _is_pure(self, value: Any) -> bool:
        if isinstance(value, torch.dtype) or any(value is each for each in _HARMLESS):
            return True
        if isinstance(value, type):
            return issubclass(value, Exception) or value in self.cls.__mro__
        if isinstance(value, FunctionType):
            home = str(value.__globals__.get("__name__"))
            if home.partition(".")[0] != "torch" or home.startswith("torch.nn.modules."):
                return self._reach(value)
        elif not isinstance(value, BuiltinFunctionType):
            return False
        elif value.__self__ is math:
            return True
        elif not str(value.__module__).startswith("torch"):
            return False
        return bool(ARITHMETIC.fullmatch(value.__name__) or RESHAPING.fullmatch(value.__name__))

    def _read_attribute(self, name: str, own: dict[str, Any]) -> None:
        """Any attribute might be the layer's."""
        if name.startswith("__") or not is_setting(own.get(name)):
            raise Unknown(f"its forward reads {name}, which may change unseen")
        bases = [base for base in self.cls.__mro__ if hasattr(base, name)]
        for base in bases:
            if name in vars(base) and not (
                self._reach(value := vars(base)[name]) or is_setting(value)
            ):
                raise Unknown(f"its forward reads {name}, which may change unseen")
        # Tensors share names such as `to` and `float` with every module.
        is_own = any(name in vars(base) for base in bases if base is not nn.Module)
        for base in bases if is_own else ():
            if base is not nn.Module:
                self._guard(base, name)
        if (is_own or name in own) and name not in ("training", "forward"):
            self.settings.add(name)


def _with_nested(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_nested(constant)
