"""Saves a recipe for a norm's output, and for an activation's, in place of the tensor.

Autograd shows each tensor that it saves to `_pack`. If the tensor's node has a recipe, or is an
elementwise step from one that has, and nothing has written to the tensor since, the recipe is saved
instead. A norm's node owns its recipe until its backward has run, and saved tensors own the rest,
so that no recipe holds an input longer than autograd does.
"""

from __future__ import annotations

import math
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn import functional as nn_functional

from fastnorm.torch._context import is_transformed
from fastnorm.torch._internals import base, outside_torch_func, pack_hook, saved_option, version

# A function of a tensor, and of whether it may overwrite that tensor.
Step = Callable[[Tensor, bool], Tensor]

# For each kind of node: the function that made it, and the options that the node has saved.
_IN_PLACE: dict[str, tuple[Any, ...]] = {
    "ReluBackward0": (nn_functional.relu,),
    "SiluBackward0": (nn_functional.silu,),
    "MishBackward0": (nn_functional.mish,),
    "HardswishBackward0": (nn_functional.hardswish,),
    "HardtanhBackward0": (nn_functional.hardtanh, "min_val", "max_val"),
    "LeakyReluBackward0": (nn_functional.leaky_relu, "negative_slope"),
    "LeakyReluBackward1": (nn_functional.leaky_relu, "negative_slope"),
}
_SAMPLES = 16


@contextmanager
def recompute() -> Iterator[None]:
    """Save memory in training, by computing the outputs of norms again in the backward pass.

    Inside this context, or a function that it decorates, the output of a fastnorm layer is not kept
    for backward, and nor is that of an activation applied to it. Gradients and running statistics
    are those of a run without it. Only the forward pass need be inside.

    Notes
    -----
    It knows ReLU, ReLU6, leaky ReLU, SiLU, GELU, Mish, hard swish, hard tanh, sigmoid and tanh, in
    place or not. A tensor that anything else has written to is kept as usual. It does nothing under
    `torch.compile`, `torch.func`, checkpointing or other saved-tensor hooks.

    Examples
    --------
    >>> block = torch.nn.Sequential(
    ...     fastnorm.torch.GroupNorm(2, 8), torch.nn.SiLU(), torch.nn.Conv2d(8, 8, 3)
    ... )
    >>> x = torch.randn(4, 8, 16, 16)
    >>> with fastnorm.torch.recompute():
    ...     loss = block(x).sum()
    >>> (saving,) = torch.autograd.grad(loss, block[2].weight)
    >>> (plain,) = torch.autograd.grad(block(x).sum(), block[2].weight)
    >>> torch.equal(saving, plain)
    True
    """
    # Only the innermost hooks apply, so these would rob others that are already there.
    if torch.compiler.is_compiling() or is_transformed() or pack_hook() is not None:
        yield
    else:
        with saved_tensors_hooks(_pack, _unpack):
            yield


def is_recomputing() -> bool:
    return pack_hook() is _pack


class Kept:
    """A saved tensor. Autograd leaves it to the hooks to notice that one was overwritten."""

    __slots__ = ("tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # An output that held its own node would never be freed.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version(tensor)

    def is_intact(self) -> bool:
        return version(self.tensor) == self.version

    def get(self) -> Tensor:
        if not self.is_intact():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {version(self.tensor)}, but was saved at "
                f"version {self.version}"
            )
        return self.tensor


def _watching(tensor: Tensor) -> Kept:
    """Follows the tensor's version without holding its memory."""
    kept = Kept(tensor.detach())
    kept.tensor.data = tensor.new_empty(0)
    return kept


class Recipe:
    """How to make one tensor again, bit for bit, from `inputs`."""

    def __init__(
        self,
        tensor: Tensor,
        node: Any,
        make: Callable[[], Tensor],
        inputs: list[Kept],
        samples: Tensor | None,
    ) -> None:
        self.make, self.inputs, self.samples = make, inputs, samples
        self.watch, self.address = _watching(tensor), tensor.data_ptr()
        self.layout = tensor.shape, tensor.stride()
        self.value: Kept | None = None
        self.uses = self.used = 0
        self.is_norm = False  # A step may hand on its own input, but a norm makes a new tensor.
        node.metadata[Recipe] = weakref.ref(self)

    def describes(self, tensor: Tensor) -> bool:
        """Whether the tensor, and what it was made from, are as they were."""
        return (
            tensor.data_ptr() == self.address
            and (tensor.shape, tensor.stride()) == self.layout
            and all(kept.is_intact() for kept in (self.watch, *self.inputs))
            and (self.samples is None or _are_close(self.samples, _samples(tensor)))
        )

    def use(self) -> Tensor:
        """The tensor. It is held from the first of its uses to the last."""
        held = self.value
        # A custom backward may have used it for scratch.
        value = held.tensor if held is not None and held.is_intact() else self.make()
        self.used = (self.used + 1) % self.uses
        self.value = Kept(value) if self.used else None
        return value

    def use_in(self, step: Step) -> Tensor:
        return step(self.use(), self.is_norm and self.uses == 1)


def remember(y: Tensor, node: Any, make: Callable[[], Tensor], inputs: list[Kept]) -> Recipe:
    """The recipe of a norm's output, for its node to hold."""
    recipe = Recipe(y, node, make, inputs, _samples(y).clone() if y.is_cpu else None)
    recipe.is_norm = True
    return recipe


def _samples(dense: Tensor) -> Tensor:
    """A few values from all over. They show a write through `.data`, which no version counts."""
    count = min(_SAMPLES, dense.numel())
    return dense.detach().as_strided((count,), (max(0, dense.numel() - 1) // max(1, count - 1),))


def _are_close(expected: Tensor, found: Tensor) -> bool:
    """An activation may round differently in a long tensor and a short one."""
    if torch.equal(expected, found):
        return True
    slack = 4 * torch.finfo(expected.dtype).eps
    close = partial(math.isclose, rel_tol=slack, abs_tol=slack)
    return all(map(close, expected.tolist(), found.tolist()))


def _step(node: Any, tensor: Tensor) -> Step | None:
    """The elementwise function by which `node` made `tensor`, if it is a known one."""
    name, dtype = node.name(), tensor.dtype
    if name in _IN_PLACE:
        function, *names = _IN_PLACE[name]
        options = [saved_option(node, option) for option in names]
        return lambda x, in_place: function(x, *options, in_place)
    if name == "GeluBackward0":
        approximate = saved_option(node, "approximate")
        return lambda x, _: nn_functional.gelu(x, approximate=approximate)
    if name == "SigmoidBackward0":
        return lambda x, _: x.sigmoid()
    if name == "TanhBackward0":
        return lambda x, _: x.tanh()
    # An activation in place may save a clone of its input. Autocast makes a copy of another type.
    if name in ("CloneBackward0", "ToCopyBackward0"):
        return lambda x, _: x.to(dtype)
    return None


def _recipe_of(node: Any) -> Recipe | None:
    reference = None if node is None else node.metadata.get(Recipe)
    return None if reference is None else reference()


def _derive(tensor: Tensor, node: Any) -> Recipe | None:
    """A recipe for a tensor that is one step from another that has one."""
    step = _step(node, tensor)
    source = None if step is None else _recipe_of(node.next_functions[0][0])
    if step is None or source is None or (tensor.shape, tensor.stride()) != source.layout:
        return None
    # The step itself must be the only write to either tensor.
    if tensor.data_ptr() == source.address:
        is_clean = version(tensor) == source.watch.version + 1
    else:
        is_clean = version(tensor) == 0 and source.watch.is_intact()
    if not (
        is_clean and tensor.is_floating_point() and tensor.device == source.watch.tensor.device
    ):
        return None
    samples = None if source.samples is None else step(source.samples, False)
    source.uses += 1
    return Recipe(tensor, node, partial(source.use_in, step), source.inputs, samples)


class _Dropped:
    """A saved tensor that is a view of what a recipe makes."""

    __slots__ = ("place", "recipe")

    def __init__(self, tensor: Tensor, whole: Tensor, recipe: Recipe) -> None:
        start = tensor.storage_offset() - whole.storage_offset()
        self.recipe, self.place = recipe, (tensor.shape, tensor.stride(), start)
        recipe.uses += 1

    def get(self) -> Tensor:
        self.recipe.watch.get()  # It raises where autograd would have.
        with torch.no_grad(), outside_torch_func():
            whole, (shape, strides, start) = self.recipe.use(), self.place
            return whole.as_strided(shape, strides, whole.storage_offset() + start)


def _lies_in(view: Tensor, whole: Tensor) -> bool:
    """A view whose `.data` has been replaced still names its old base."""
    return not view.is_nested and view.untyped_storage() is whole.untyped_storage()


def _pack(tensor: Tensor) -> Kept | _Dropped:
    whole = base(tensor)
    node = whole.grad_fn
    if (
        node is not None
        and type(tensor) is Tensor
        and tensor.dtype is whole.dtype
        and not tensor.is_neg()
    ):
        recipe = _recipe_of(node) or _derive(whole, node)
        if recipe is not None and recipe.describes(whole) and _lies_in(tensor, whole):
            return _Dropped(tensor, whole, recipe)
    return Kept(tensor)


def _unpack(saved: Kept | _Dropped) -> Tensor:
    return saved.get()
