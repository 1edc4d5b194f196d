"""Saves a recipe for a norm's output, and for an activation's, in place of the tensor."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch.autograd.graph import saved_tensors_hooks

from fastnorm.torch._context import is_transformed
from fastnorm.torch._internals import pack_hook
from fastnorm.torch._recompute.recipes import Saved
from fastnorm.torch._recompute.recorder import Recorder


@contextmanager
def recompute() -> Iterator[None]:
    """Save memory in training, by computing the outputs of norms again in the backward pass.

    Inside this context, or a function that it decorates, the output of a norm is not kept for
    backward, and nor is that of an activation applied to it. Gradients and running statistics are
    those of a run without it. Only the forward pass need be inside.

    Notes
    -----
    It serves torch's norms and fastnorm's, as layers or as functions. A class that is written in
    elementary operations, such as Llama's, needs `convert`.

    It knows ReLU, ReLU6, leaky ReLU, SiLU, GELU, Mish, hard swish, hard tanh, sigmoid and tanh, in
    place or not. A tensor that anything else has written to is kept as usual. It does nothing under
    `torch.compile`, `torch.func`, checkpointing or other saved-tensor hooks.

    Examples
    --------
    >>> block = torch.nn.Sequential(
    ...     torch.nn.GroupNorm(2, 8), torch.nn.SiLU(), torch.nn.Conv2d(8, 8, 3)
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
        with Recorder() as recorder, saved_tensors_hooks(recorder.pack, Saved.get):
            yield
