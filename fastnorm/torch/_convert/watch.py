"""Runs a library's `forward` with the operations, sizes and children that it may use, and no more.

It may use only arithmetic that has no threshold and no branch on the data. Two such functions that
agree at random points agree everywhere.
"""

from __future__ import annotations

from typing import Any, NoReturn

from torch import Tensor
from torch.overrides import TorchFunctionMode

from fastnorm.torch._convert.reader import ARITHMETIC, RESHAPING, Unknown


class Opaque:
    """Stands in for what the class may pass on, but not look at."""

    def __init__(self, what: str) -> None:
        self._what = what

    def _refuse(self, *_: Any) -> NoReturn:
        raise Unknown(f"its forward looks at {self._what}")

    __eq__ = __ne__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse
    __bool__ = __hash__ = __index__ = __format__ = __str__ = __repr__ = __getattr__ = _refuse


class Child(Opaque):
    """Stands in for one of the layer's children. It notes each call as (name, input, result)."""

    def __init__(self, name: str, calls: list[tuple[str, Any, Any]]) -> None:
        super().__init__(f"its child {name}")
        self._name, self._calls = name, calls

    def __call__(self, x: Any) -> Opaque:
        self._calls.append((self._name, x, Opaque(f"the result of its child {self._name}")))
        result: Opaque = self._calls[-1][2]
        return result


class Watch(TorchFunctionMode):
    """Of x's sizes it shows only 1 and `width`, which are the same in every call of one key."""

    def __init__(self, x: Tensor, width: int) -> None:
        super().__init__()
        self.width = width
        self.derived = [x]  # the tensors that were computed from x
        self.numbers: set[float] = set()
        self.names: set[str] = set()

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        name = (function.__self__ if function.__name__ == "__get__" else function).__name__
        values = (*arguments, *keywords.values())
        sources = values[:1] if name in ("to", "type_as") else values
        is_derived = any(value is tensor for value in sources for tensor in self.derived)
        is_allowed = ARITHMETIC.fullmatch(name) or (RESHAPING.fullmatch(name) and not is_derived)
        allows_a_branch = name == "__float__" or "rounding_mode" in keywords
        if allows_a_branch or not (is_allowed or name in ("shape", "size")):
            raise Unknown(f"its forward calls {name.strip('_')}")
        self.names.add(name)
        self.numbers.update(value for value in values if isinstance(value, float))
        result = function(*arguments, **keywords)
        if is_derived and name in ("shape", "size"):
            return self._size(result) if isinstance(result, int) else tuple(map(self._size, result))
        for each in result if isinstance(result, tuple) else [result]:
            if isinstance(each, Tensor) and each.is_floating_point() != _has_floats(values):
                raise Unknown("its forward computes with integers")
            if is_derived and isinstance(each, Tensor):
                self.derived.append(each)
        return result

    def _size(self, size: int) -> int | Opaque:
        return size if size in (1, self.width) else Opaque("the size of its input")


def _has_floats(values: tuple[Any, ...]) -> bool:
    return all(value.is_floating_point() for value in values if isinstance(value, Tensor))
