"""The norms of `torch.nn.functional`, with masks and fused activations, and three more."""

from __future__ import annotations

import re
from collections.abc import Sequence

import torch
from torch import Tensor

from fastnorm._ops.docstrings import PARAMETERS, Function, documented
from fastnorm.torch._arguments import (
    autocast,
    autocast_rms,
    check_tensors,
    rms_eps,
    running_statistics,
    trailing_axes,
)
from fastnorm.torch._routes import add_and_normalize, normalize
from fastnorm.torch._spec import Activation, EpsMode, Spec

__all__ = [
    "add_layer_norm",
    "add_rms_norm",
    "batch_norm",
    "group_norm",
    "instance_norm",
    "layer_norm",
    "mvn",
    "rms_norm",
]

_GLOSSARY = {
    **{
        name: re.sub("^array", "Tensor", text).replace("`x`", "`input`")
        for name, text in PARAMETERS.items()
    },
    "input": """Tensor
        Of a float or integer type, in any layout.""",
    "weight": """Tensor, optional
        Multiplies the normalized values. Of shape `normalized_shape`, or else (C,).""",
    "bias": """Tensor, optional
        Added after the weight, and shaped as it may be.""",
    "normalized_shape": """sequence of int
        The last sizes of the input, which the statistics are taken over.""",
}


def _documented(function: Function) -> Function:
    return documented(function, _GLOSSARY)


@_documented
def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Normalize each channel of (N, C, ...) input, over the batch and the other axes.

    Parameters
    ----------
    training : bool
        Use the batch's statistics, and blend them into the running ones in place. Otherwise the
        running statistics are used, if there are any.

    Returns
    -------
    Tensor
        Of the input's shape.

    Examples
    --------
    >>> x, mean, var = torch.tensor([[1.0], [3.0]]), torch.zeros(1), torch.ones(1)
    >>> fastnorm.torch.functional.batch_norm(x, mean, var, training=True, eps=0.0).tolist()
    [[-1.0], [1.0]]
    >>> mean
    tensor([0.2000])
    """
    check_tensors(input=input, weight=weight, bias=bias)
    check_tensors(running_mean=running_mean, running_var=running_var)
    running = running_statistics(running_mean, running_var, momentum)
    frozen = running is not None and not training
    spec = Spec("batch_norm", eps, activation, negative_slope, (), 0, frozen)
    return normalize(spec, input, weight, bias, mask, running)


@_documented
def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Normalize each channel of each sample of (N, C, ...) input.

    Parameters
    ----------
    weight : Tensor, optional
        Of shape (C,), or with `use_input_stats` also (N, C).
    use_input_stats : bool
        Use each sample's statistics, and blend their average into the running ones in place.
        Otherwise the running statistics are used.

    Returns
    -------
    Tensor
        Of the input's shape.

    Examples
    --------
    >>> x, valid = torch.tensor([[[1.0, 3.0, 99.0]]]), torch.tensor([[[1, 1, 0]]])
    >>> fastnorm.torch.functional.instance_norm(x, eps=0.0, mask=valid)
    tensor([[[-1.,  1.,  0.]]])
    """
    check_tensors(input=input, weight=weight, bias=bias)
    check_tensors(running_mean=running_mean, running_var=running_var)
    running = running_statistics(running_mean, running_var, momentum)
    if not use_input_stats:
        if running is None:
            raise ValueError("use_input_stats=False needs running_mean and running_var")
        spec = Spec("batch_norm", eps, activation, negative_slope, frozen=True)
        return normalize(spec, input, weight, bias, mask, running)
    spec = Spec("instance_norm", eps, activation, negative_slope)
    return normalize(spec, input, weight, bias, mask, running)


@_documented
def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Normalize each group of channels of each sample of (N, C, ...) input.

    Parameters
    ----------
    weight : Tensor, optional
        Of shape (C,) or (N, C).

    Returns
    -------
    Tensor
        Of the input's shape.

    Examples
    --------
    >>> x = torch.tensor([[1.0, 3.0, 50.0, 10.0]])
    >>> fastnorm.torch.functional.group_norm(x, 2, eps=0.0, activation="relu")
    tensor([[0., 1., 1., 0.]])
    """
    check_tensors(input=input, weight=weight, bias=bias)
    spec = Spec("group_norm", eps, activation, negative_slope, (), num_groups)
    return normalize(spec, autocast(input), weight, bias, mask)


@_documented
def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    mask: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Normalize over the last axes.

    Returns
    -------
    Tensor
        Of the input's shape.

    Examples
    --------
    >>> fastnorm.torch.functional.layer_norm(torch.tensor([[1.0, 3.0]]), [2], eps=0.0)
    tensor([[-1.,  1.]])
    """
    check_tensors(input=input, weight=weight, bias=bias)
    spec = Spec(
        "layer_norm", eps, activation, negative_slope, trailing_axes(input, normalized_shape)
    )
    return normalize(spec, autocast(input), weight, bias, mask)


@_documented
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    mask: Tensor | None = None,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> Tensor:
    """Divide by the root mean square over the last axes.

    Parameters
    ----------
    eps : float, optional
        Added to the mean square. By default float32's precision, or float64's for such input.

    Returns
    -------
    Tensor
        Of the input's shape.

    Examples
    --------
    >>> fastnorm.torch.functional.rms_norm(torch.tensor([[1.0, 7.0]]), [2])
    tensor([[0.2000, 1.4000]])
    """
    check_tensors(input=input, weight=weight)
    eps = rms_eps(input.dtype) if eps is None else eps
    spec = Spec("rms_norm", eps, activation, negative_slope, trailing_axes(input, normalized_shape))
    return normalize(spec, autocast_rms(input), weight, None, mask)


@_documented
def mvn(
    input: Tensor,
    *,
    axis: int | Sequence[int] | None,
    normalize_variance: bool = True,
    eps: float = 1e-9,
    eps_mode: EpsMode = "inside_sqrt",
    mask: Tensor | None = None,
) -> Tensor:
    """Subtract the mean over any axes, and divide by the standard deviation.

    Returns
    -------
    Tensor
        Of the input's shape.

    Examples
    --------
    >>> x = torch.tensor([[1.0, 2.0], [5.0, 4.0]])
    >>> fastnorm.torch.functional.mvn(x, axis=0, normalize_variance=False).tolist()
    [[-2.0, -1.0], [2.0, 1.0]]
    """
    check_tensors(input=input)
    if axis is None:
        axis = range(input.dim())
    axes = tuple(axis) if isinstance(axis, Sequence) else (axis,)
    spec = Spec("mvn", eps, axis=axes, normalize_variance=normalize_variance, eps_mode=eps_mode)
    return normalize(spec, input, None, None, mask)


@_documented
def add_layer_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    *,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """Add a residual and take the layer norm of the sum, in one pass.

    Returns
    -------
    y : Tensor
        The norm of `total`, in the input's type.
    total : Tensor
        ``input + residual``, in the wider of their types.

    Examples
    --------
    >>> update, stream = torch.tensor([0.0, 2.0]), torch.ones(2)
    >>> fastnorm.torch.functional.add_layer_norm(update, stream, [2], eps=0.0)
    (tensor([-1.,  1.]), tensor([1., 3.]))
    """
    check_tensors(input=input, residual=residual, weight=weight, bias=bias)
    spec = Spec(
        "layer_norm", eps, activation, negative_slope, trailing_axes(input, normalized_shape)
    )
    return add_and_normalize(spec, input, residual, weight, bias)


@_documented
def add_rms_norm(
    input: Tensor,
    residual: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
    *,
    activation: Activation | None = None,
    negative_slope: float = 0.01,
) -> tuple[Tensor, Tensor]:
    """Add a residual and take the RMS norm of the sum, in one pass.

    Parameters
    ----------
    eps : float, optional
        As in `rms_norm`.

    Returns
    -------
    y : Tensor
        The norm of `total`, in the input's type.
    total : Tensor
        ``input + residual``, in the wider of their types.

    Examples
    --------
    >>> update, stream = torch.randn(4, 512, dtype=torch.bfloat16), torch.randn(4, 512)
    >>> y, stream = fastnorm.torch.functional.add_rms_norm(update, stream, [512])
    >>> y.dtype, stream.dtype
    (torch.bfloat16, torch.float32)
    """
    check_tensors(input=input, residual=residual, weight=weight)
    eps = rms_eps(torch.promote_types(input.dtype, residual.dtype)) if eps is None else eps
    spec = Spec("rms_norm", eps, activation, negative_slope, trailing_axes(input, normalized_shape))
    return add_and_normalize(spec, input, residual, weight, None)


# torch.fx cannot step into these, so it records them whole.
for _name in __all__:
    torch.fx.wrap(_name)
