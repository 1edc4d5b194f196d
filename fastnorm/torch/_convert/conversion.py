"""Puts a `forward` on a layer, which keeps its class. Tools look layers up by their exact type."""

from __future__ import annotations

import inspect
import sys
import warnings
import weakref
from functools import lru_cache, partial, update_wrapper
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling
from torch.fx import Proxy

from fastnorm.torch._convert import beneath
from fastnorm.torch._convert.forms import Form
from fastnorm.torch._convert.plans import Plan, Planner
from fastnorm.torch._executors.distributed import group_name
from fastnorm.torch._executors.eager import is_unwatched
from fastnorm.torch._internals import REPLICATE, called_layer, despite_side_effects
from fastnorm.torch._modules import fx

_KEY = "__fastnorm__"  # TorchScript passes over such a name.


class Conversion:
    """The methods that a converted layer has in its `__dict__`.

    They refer to the layer weakly, or a dropped model would wait for the garbage collector. In case
    someone has kept only its `forward`, they hold its `__dict__`, and leave that when it dies.
    """

    is_compiling = staticmethod(is_dynamo_compiling)
    count_references = staticmethod(sys.getrefcount)

    def __init__(self, layer: nn.Module) -> None:
        self.cls, self.state = type(layer), vars(layer)
        self.reference = weakref.ref(layer, partial(_uninstall, vars(layer)))
        self.form: Form | None = None
        self.is_active = self.is_planned = self.synchronizes = False
        self.goes_beneath = True

    def follow(self, plan: Plan) -> None:
        self.form = plan if isinstance(plan, Form) and not self.synchronizes else None
        self.goes_beneath = plan is None or (isinstance(plan, Form) and plan.calls_torchs)
        self.is_planned = True

    def layer(self) -> Any:
        layer = self.reference()
        if layer is None:
            layer = object.__new__(self.cls)
            layer.__dict__ = self.state
        return layer

    def forward(self, *inputs: Any, **keywords: Any) -> Any:
        # `_disguised` gives this code other globals, so it must use none.
        if not self.is_compiling():
            # Only this call and the `__dict__` refer to that method, until the dict is copied.
            is_shared = self.count_references(self.state.get("__prepare_scriptable__")) > 2
            if is_shared and (clone := self.called_clone()) is not None:
                return self.hand_over(clone).forward(*inputs, **keywords)
            if self.form is not None:
                y = self.form.run(self.reference() or self.layer(), inputs, keywords)
                if y is not None:
                    return y
        return self.in_general(inputs, keywords)

    def called_clone(self) -> nn.Module | None:
        """The layer that is being called, if it has this `forward` from a copy of the `__dict__`.

        Meta-learning libraries clone layers in that way, and then replace their parameters.
        """
        layer = called_layer()
        if layer is None or vars(layer) is vars(self.layer()):
            return None
        return layer if getattr(vars(layer).get("forward"), "__self__", None) is self else None

    def in_general(self, inputs: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        """The layer's own `forward`, with the kernels beneath it where they may be."""
        layer, ranks = self.layer(), None
        if self.synchronizes:
            if inputs and isinstance(inputs[0], Proxy):  # torch has no operator for this.
                return fx.call(layer, *inputs)
            ranks = group_name(layer.process_group) if layer.training else None
        elif (
            not is_dynamo_compiling() and self.is_active and not self.is_planned and is_unwatched()
        ):
            self.follow(Planner().plan(layer))  # It has been copied or loaded.
            return self.forward(*inputs, **keywords)
        if ranks is None and not (self.is_active and self.goes_beneath and beneath.is_wanted()):
            return type(layer).forward(layer, *inputs, **keywords)
        if is_dynamo_compiling():
            return despite_side_effects(beneath.run, layer, inputs, keywords, ranks)
        return beneath.run(layer, inputs, keywords, ranks)

    def install(self) -> None:
        vars(self.layer()).update(
            {
                _KEY: self,
                "forward": MethodType(_disguised(type(self.layer()).forward), self),
                "__reduce_ex__": self.reduce_layer,
                "__prepare_scriptable__": self.prepare_scriptable,
                REPLICATE: self.replicate,
            }
        )

    def reduce_layer(self, protocol: int) -> Any:
        """A copy, shallow or deep, or a pickle, gets methods of its own."""
        layer = self.layer()
        cls: Any = type(layer)
        make, arguments, state, *rest = cls.__reduce_ex__(layer, protocol)
        if isinstance(state, dict):
            state = {name: value for name, value in state.items() if not _is_installed(name, value)}
        return rebuild, (make, arguments, self.synchronizes), state, *rest

    def __reduce__(self) -> Any:
        """A wrapper, such as accelerate's, may hold the layer's `forward` under another name."""
        if not self.is_active:
            return Conversion, (self.layer(),)
        return adopt, (self.layer(), self.synchronizes)

    def replicate(self) -> nn.Module:
        layer = self.layer()
        return self.hand_over(getattr(type(layer), REPLICATE)(layer))

    def hand_over(self, clone: nn.Module) -> nn.Module:
        """Give methods of its own to a layer that has a copy of this one's `__dict__`."""
        _uninstall(vars(clone))
        if self.is_active and not is_wrapped(clone):
            vars(adopt(clone, self.synchronizes)).update(
                form=self.form, is_planned=self.is_planned, goes_beneath=self.goes_beneath
            )
        return clone

    def prepare_scriptable(self) -> Any:
        """TorchScript compiles the class's own `forward`, which `_disguised` shows it."""
        layer = self.layer()
        if self.synchronizes:
            warnings.warn(f"a scripted {type(layer).__name__} does not synchronize", stacklevel=2)
        if not is_wrapped(layer):
            self.install()  # The class's `forward` may have been patched since.
        prepare = getattr(type(layer), "__prepare_scriptable__", None)
        return layer if prepare is None else prepare(layer)


@lru_cache
def _disguised(own: Any) -> Any:
    """`Conversion.forward`, with the signature, source and globals of a class's own."""
    # The compiler limits the variants of each code object, so each class has its own.
    code = Conversion.forward.__code__.replace()
    function = update_wrapper(FunctionType(code, getattr(own, "__globals__", {})), own)
    function.__name__ = "forward"  # by which a method is pickled
    return function


def conversion_of(layer: nn.Module) -> Conversion | None:
    return _own_conversion(layer) if "forward" in vars(layer) else None


def _own_conversion(layer: nn.Module) -> Conversion | None:
    """Not that of another layer, whose `__dict__` this one has copied."""
    found: Conversion | None = vars(layer).get(_KEY)
    return found if found is not None and vars(found.layer()) is vars(layer) else None


def is_wrapped(layer: nn.Module) -> bool:
    """Whether the layer has someone else's `forward`. accelerate leaves the class's behind."""
    forward = vars(layer).get("forward")
    is_the_classs = inspect.ismethod(forward) and forward == MethodType(type(layer).forward, layer)
    return not (forward is None or is_the_classs or _is_installed("forward", forward))


def adopt(layer: nn.Module, synchronizes: bool = False) -> Conversion:
    """The layer's conversion, which is new if it had none. Stored models name this function."""
    conversion = conversion_of(layer) or Conversion(layer)
    if not conversion.is_active:
        conversion.install()
    conversion.is_active, conversion.synchronizes = True, synchronizes
    return conversion


def rebuild(make: Any, arguments: tuple[Any, ...], synchronizes: bool) -> nn.Module:
    """An empty layer that is converted. Stored models name this function."""
    layer: nn.Module = make(*arguments)
    adopt(layer, synchronizes)
    return layer


def release(layer: nn.Module) -> None:
    """Undo `adopt`. A wrapper that holds the `forward` now reaches the class's own through it."""
    if (conversion := _own_conversion(layer)) is not None:
        conversion.form, conversion.is_active, conversion.synchronizes = None, False, False
    _uninstall(vars(layer))


def _is_installed(name: str, value: Any) -> bool:
    return name == _KEY or (
        name in ("forward", "__reduce_ex__", "__prepare_scriptable__", REPLICATE)
        and isinstance(getattr(value, "__self__", None), Conversion)
    )


def _uninstall(own: dict[str, Any], _: Any = None) -> None:
    for name in [name for name, value in own.items() if _is_installed(name, value)]:
        del own[name]
