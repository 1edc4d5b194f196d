"""A saved tensor, and the recipe that can stand in for its memory."""

from __future__ import annotations

import weakref
from collections.abc import Callable

import torch
from torch import Tensor, UntypedStorage

from fastnorm.torch._internals import outside_torch_func, outside_torch_function, version
from fastnorm.torch._recompute.checksums import checksum

# A tensor's shape, strides and offset in its storage.
Place = tuple[torch.Size, tuple[int, ...], int]


def place_of(tensor: Tensor) -> Place:
    return tensor.shape, tensor.stride(), int(tensor.storage_offset())


def copied(strides: tuple[int, ...], dtype: torch.dtype, x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, strides, dtype=dtype).copy_(x)


class Saved:
    """What autograd holds in a tensor's stead. It leaves the hooks to notice a write in place."""

    __slots__ = ("__weakref__", "dependents", "place", "recipe", "tensor", "version")

    def __init__(self, tensor: Tensor) -> None:
        # An output that held its own node would never be freed.
        self.tensor = tensor if tensor.grad_fn is None else tensor.detach()
        self.version = version(tensor)
        self.recipe: Recipe | None = None
        # Recipes that start from this tensor. So none holds it for longer than autograd does.
        self.dependents: list[Recipe] = []

    def drop(self, recipe: Recipe, place: Place | None = None) -> None:
        """Let go of the memory, but go on following the tensor's version."""
        self.recipe, self.place = recipe, place or place_of(self.tensor)
        self.tensor = self.tensor.detach()
        self.tensor.data = self.tensor.new_empty(0)
        recipe.add_use()

    def is_intact(self) -> bool:
        return version(self.tensor) == self.version

    def get(self) -> Tensor:
        if not self.is_intact():
            raise RuntimeError(
                "one of the variables needed for gradient computation has been modified by an "
                f"inplace operation: it is at version {version(self.tensor)}, but was saved at "
                f"version {self.version}"
            )
        if self.recipe is None:
            return self.tensor
        with torch.no_grad(), outside_torch_func(), outside_torch_function():
            return self.recipe.use().as_strided(*self.place)


class Input(Saved):
    """A tensor that a norm is computed from."""

    __slots__ = ("checksum", "size")

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.detach())
        self.size = tensor.untyped_storage().nbytes()
        self.checksum = self._measure()

    def _measure(self) -> tuple[int, int] | None:
        """A slice is copied, since the storage around it may be of any size."""
        whole = self.tensor if self.tensor.nbytes >= self.size else self.tensor.clone()
        return checksum(whole.untyped_storage())

    def is_unchanged(self) -> bool:
        return (
            self.checksum is not None
            and self.is_intact()
            and self.tensor.untyped_storage().nbytes() == self.size
            and self._measure() == self.checksum
        )


class Recipe:
    """How to fill a storage again, bit for bit, with what `tensor`'s holds now.

    `owner` is the norm's saved input. `source` is the recipe that `make` uses, if it uses one.
    """

    def __init__(
        self,
        tensor: Tensor,
        make: Callable[[], Tensor],
        inputs: list[Input],
        owner: Saved,
        source: Recipe | None = None,
    ) -> None:
        self.make, self.inputs, self.source = make, inputs, source
        self.dtype, self.strides = tensor.dtype, tensor.stride()
        self.checksum = checksum(tensor.untyped_storage())
        self.owner = weakref.ref(owner)
        self.value: Saved | None = None
        self.uses = self.used = 0
        owner.dependents.append(self)

    def then(self, step: Callable[[Tensor], Tensor], x: Tensor, result: Tensor) -> Recipe | None:
        """The recipe of `result`, which is `step(x)`, where x is a view of what this one makes."""
        owner, place = self.owner(), place_of(x)
        if owner is None:
            return None
        return Recipe(result, lambda: step(self.use().as_strided(*place)), self.inputs, owner, self)

    def describes(self, storage: UntypedStorage) -> bool:
        """Whether every value of the storage, and of what it was made from, is as it was."""
        return (
            self.checksum is not None
            and checksum(storage) == self.checksum
            and all(each.is_unchanged() for each in self.inputs)
        )

    def add_use(self) -> None:
        self.uses += 1
        if self.uses == 1 and self.source is not None:
            self.source.add_use()

    def use(self) -> Tensor:
        """A tensor in the storage. It is held from the first of its uses to the last."""
        held = self.value
        # A custom backward may have used it for scratch.
        value = held.tensor if held is not None and held.is_intact() else self.make()
        if value.stride() != self.strides:  # A norm may lay out the result of a copy otherwise.
            value = copied(self.strides, self.dtype, value)
        self.used = (self.used + 1) % self.uses
        self.value = Saved(value) if self.used else None
        return value
