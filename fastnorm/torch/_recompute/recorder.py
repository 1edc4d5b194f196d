"""Watches the forward pass, and gives autograd a recipe for each tensor that has one.

As a function mode it sees norms, activations and casts being called, and notes a recipe for the
storage of each result. As autograd's pack hook it sees each tensor that is saved, and drops one
whose storage its recipe still describes.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, UntypedStorage
from torch.autograd.graph import saved_tensors_hooks
from torch.compiler import is_compiling
from torch.nn import functional

from fastnorm.torch import _context, _internals
from fastnorm.torch._internals import outside_torch_function
from fastnorm.torch._recompute.recipes import Input, Recipe, Saved, copied, place_of

_NORMS = {
    getattr(space, f"{kind}_norm")
    for kind in ("batch", "instance", "group", "layer", "rms")
    for space in (functional, torch)
}
# Each spelling of an activation, and the function that does the same out of place.
_ACTIVATIONS = {
    getattr(space, spelling): getattr(functional, name)
    for name in (
        *("relu", "relu6", "leaky_relu", "silu", "gelu", "mish"),
        *("hardswish", "hardtanh", "sigmoid", "tanh"),
    )
    for spelling in (name, f"{name}_")
    for space in (functional, torch, Tensor)
    if hasattr(space, spelling)
}
_COPIES = {
    torch.clone,
    *(Tensor.clone, Tensor.contiguous, Tensor.to, Tensor.type, Tensor.type_as),
    *(Tensor.half, Tensor.bfloat16, Tensor.float, Tensor.double),
}
_NOTED = {*_NORMS, *_ACTIVATIONS, *_COPIES}
# A check reads the whole storage, so a loop over small slices of it would take quadratic time.
_MOST_PARTS = 16


def recorder_of(pack: Any) -> Recorder | None:
    """The recorder whose hook this is."""
    owner = getattr(pack, "__self__", None)
    return owner if isinstance(owner, Recorder) else None


class Recorder(_context.Transparent):
    def __init__(self) -> None:
        super().__init__()
        self.recipes: weakref.WeakKeyDictionary[UntypedStorage, weakref.ref[Recipe]]
        self.recipes = weakref.WeakKeyDictionary()
        self.arguments: tuple[Any, ...] = ()  # of the call that is under way
        self.collected: list[Saved] | None = None  # by `saving`

    def __torch_function__(
        self, function: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if is_compiling():
            return function(*arguments, **keywords)
        if function in _NOTED and arguments and self._is_in_charge():
            if _context.awaits_subclass(types):
                return NotImplemented  # The call comes back here once the subclass has had its say.
            if _has_memory(arguments[0]):
                note = self._norm if function in _NORMS else self._step
                return note(function, arguments, keywords)
        self.arguments = arguments
        try:
            return function(*arguments, **keywords)
        finally:
            self.arguments = ()

    def _is_in_charge(self) -> bool:
        """Whether tensors are saved here, and a call would do the same if it were repeated."""
        return (
            torch.is_grad_enabled()
            and recorder_of(_internals.pack_hook()) is self
            and not (_internals.count_dispatch_modes() or _internals.in_jit_trace())
            and not (_context.is_transformed() or _context.has_foreign_mode())
        )

    def pack(self, tensor: Tensor) -> Saved:
        saved = Saved(tensor)
        if self.collected is not None:
            self.collected.append(saved)
        elif self.recipes and not (_internals.count_dispatch_modes() or _context.is_transformed()):
            with outside_torch_function():
                if recipe := self._recipe_of(tensor) or self._recipe_of_cast(tensor):
                    saved.drop(recipe)
        return saved

    def saving(self, function: Any, /, *arguments: Any, **keywords: Any) -> tuple[Any, list[Saved]]:
        """The function's result, and the tensors that it saved. They are all kept."""
        collected = self.collected = []
        try:
            return function(*arguments, **keywords), collected
        finally:
            self.collected = None

    def remember(
        self,
        y: Tensor,
        saved: list[Saved],
        repeat: Callable[..., Tensor],
        x: Tensor,
        mask: Tensor | None = None,
    ) -> Recipe | None:
        """Note that y is `repeat(x)`, or `repeat(x, mask)`, if the norm has `saved` x anyway."""
        owner = next((each for each in saved if _share_memory(each.tensor, x)), None)
        if owner is None:
            return None
        inputs = [Input(tensor) for tensor in (x, mask) if tensor is not None]
        return self._note(y, Recipe(y, partial(_call_on, repeat, inputs), inputs, owner))

    def _note(self, tensor: Tensor, recipe: Recipe | None) -> Recipe | None:
        if recipe is not None:
            self.recipes[tensor.untyped_storage()] = weakref.ref(recipe)
        return recipe

    def _recipe_of(self, tensor: Tensor) -> Recipe | None:
        if not _has_memory(tensor):
            return None
        storage = tensor.untyped_storage()
        reference = self.recipes.get(storage)
        recipe = None if reference is None else reference()
        if recipe is None or recipe.dtype is not tensor.dtype:
            return None
        if tensor.nbytes * _MOST_PARTS < storage.nbytes():
            return None
        return recipe if recipe.describes(storage) else None

    def _recipe_of_cast(self, tensor: Tensor) -> Recipe | None:
        """Autocast casts an operator's arguments where no function mode sees it."""
        cast = _internals.base(tensor)
        node = cast.grad_fn
        if node is None or node.name() != "ToCopyBackward0":
            return None
        for x in self.arguments:
            if isinstance(x, Tensor) and x.grad_fn is node.next_functions[0][0] is not None:
                recipe = self._recipe_of_copy(x, cast)
                if recipe is not None and torch.equal(x.detach().to(cast.dtype), cast.detach()):
                    return recipe if _share_memory(tensor, cast) else None
        return None

    def _recipe_of_copy(self, x: Tensor, copy: Any) -> Recipe | None:
        if not (_has_memory(copy) and copy.shape == x.shape and copy.device == x.device):
            return None
        source = None if _share_memory(x, copy) or not _fills(copy) else self._recipe_of(x)
        return source and source.then(partial(copied, copy.stride(), copy.dtype), x, copy)

    def _norm(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        (y, saved), x = self.saving(function, *arguments, **keywords), arguments[0]
        others = [each for each in (*arguments[1:], *keywords.values()) if torch.is_tensor(each)]
        with outside_torch_function():
            if not (saved and _has_memory(y) and all(map(_has_memory, others))):
                return y
            repeat = _Repeat(function, arguments, keywords)
            large = {
                place: each.tensor
                for place, each in enumerate(saved)
                if each.tensor.numel() == x.numel()
                and not any(_share_memory(each.tensor, other) for other in others)
            }
            if not any(_share_memory(tensor, x) for tensor in large.values()):
                # Instance and RMS norm may save a copy of x, and leave x itself free to change.
                copies = (_shaped_like(x, tensor) for tensor in large.values())
                x = next((copy for copy in copies if torch.equal(copy, x.detach())), x)
            recipe = self.remember(y, saved, repeat, x)
            # RMS norm is written in steps, and saves what it has yet to multiply by the weight.
            for place, tensor in large.items():
                if recipe and (owner := recipe.owner()) and not _share_memory(tensor, x):
                    make = partial(_call_on, partial(repeat.saved, place), recipe.inputs)
                    saved[place].drop(Recipe(tensor, make, recipe.inputs, owner))
        return y

    def _step(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> Any:
        """An activation or a copy."""
        x, *options = arguments
        if function in _COPIES:
            copy = function(*arguments, **keywords)
            with outside_torch_function():
                self._note(copy, self._recipe_of_copy(x, copy))
            return copy
        with outside_torch_function():
            is_simple = not any(map(torch.is_tensor, (*options, *keywords.values())))
            source = self._recipe_of(x) if is_simple and x.requires_grad else None
        if source is None:
            return function(*arguments, **keywords)
        z, saved = self.saving(function, *arguments, **keywords)
        with outside_torch_function():
            if not _fills(z):  # Part of a tensor was overwritten.
                return z
            named = {name: value for name, value in keywords.items() if name != "inplace"}
            activation = _ACTIVATIONS[function]
            recipe = self._note(z, source.then(lambda y: activation(y, *options, **named), x, z))
            # It saves its result, or its input, or in place a clone of its input.
            for each in saved if recipe else ():
                if recipe and _share_memory(each.tensor, z):
                    each.drop(recipe)
                else:
                    each.drop(source, place_of(x))
        return z


class _Repeat:
    """One of torch's norms, to be called again on the same values.

    It has copies of the other tensors, so that running statistics move once, and FSDP may free the
    parameters.
    """

    def __init__(self, function: Any, arguments: Any, keywords: dict[str, Any]) -> None:
        x, device = arguments[0], arguments[0].device.type
        rest = [_copy_of(value) for value in arguments[1:]]
        named = {name: _copy_of(value) for name, value in keywords.items()}
        self.call: Callable[[Tensor], Tensor] = lambda x: function(x, *rest, **named)
        self.dtype, self.requires_grad = x.dtype, x.requires_grad
        self.autocast = device, torch.get_autocast_dtype(device), torch.is_autocast_enabled(device)

    def __call__(self, x: Tensor) -> Tensor:
        with torch.autocast(*self.autocast):
            return self.call(x.to(self.dtype))

    def saved(self, place: int, x: Tensor) -> Tensor:
        """One of the tensors that the call saves."""
        seen: list[Any] = []
        hooks = saved_tensors_hooks(lambda tensor: seen.append(tensor.detach()), seen.__getitem__)
        with torch.enable_grad(), hooks:
            self(x.to(self.dtype).detach().requires_grad_(self.requires_grad))
        tensor: Tensor = seen[place]
        return tensor


def _copy_of(value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    return value.detach().clone().requires_grad_(value.requires_grad)


def _call_on(function: Callable[..., Tensor], inputs: list[Input]) -> Tensor:
    return function(*(each.get() for each in inputs))


def _shaped_like(x: Tensor, tensor: Tensor) -> Tensor:
    """Even an idle reshape changes the stride of an axis of size 1, and with it a norm's layout."""
    return tensor if tensor.shape == x.shape else tensor.reshape(x.shape)


def _has_memory(value: Any) -> bool:
    """Whether this is a tensor whose values lie plainly in its storage."""
    if not isinstance(value, Tensor) or _context.dispatches_itself(type(value)):
        return False
    with outside_torch_function():
        is_reachable = (value.is_cpu or value.is_cuda) and _internals.has_storage(value)
        return is_reachable and not (
            value.is_nested or value.is_neg() or value.is_conj() or value.is_quantized
        )


def _share_memory(first: Tensor, second: Tensor) -> bool:
    return first.untyped_storage() is second.untyped_storage()


def _fills(tensor: Tensor) -> bool:
    return tensor.nbytes == tensor.untyped_storage().nbytes()
