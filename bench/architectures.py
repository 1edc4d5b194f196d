"""Real architectures, built from their libraries' own classes with random weights."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn


@dataclass(frozen=True)
class Architecture:
    """`make` takes the library's module. Integer inputs are tokens."""

    name: str
    library: str
    shape: tuple[int, ...]
    make: Callable[[Any], nn.Module]
    call: Callable[[nn.Module, Tensor], Tensor] = lambda model, x: model(x)
    tokens: bool = False

    def build(self) -> tuple[nn.Module, Tensor]:
        torch.manual_seed(0)
        model = self.make(import_module(self.library))
        return model, torch.randint(1000, self.shape) if self.tokens else torch.randn(self.shape)


def _first_output(model: nn.Module, x: Tensor) -> Tensor:
    return model(x)[0]


def _unet(diffusers: Any) -> nn.Module:
    return diffusers.UNet2DModel(
        block_out_channels=(64, 128, 128),
        down_block_types=("DownBlock2D", "DownBlock2D", "AttnDownBlock2D"),
        up_block_types=("AttnUpBlock2D", "UpBlock2D", "UpBlock2D"),
        layers_per_block=1,
    )


def _dynunet(nets: Any) -> nn.Module:
    return nets.DynUNet(3, 1, 2, [3] * 4, [1, 2, 2, 2], [2] * 3, filters=[16, 32, 64, 128])


def _bert(transformers: Any) -> nn.Module:
    """The size of MiniLM."""
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_hidden_layers": 6}
    dropouts = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
    return transformers.BertModel(transformers.BertConfig(vocab_size=1000, **sizes, **dropouts))


def _vit(transformers: Any) -> nn.Module:
    """ViT-Small."""
    sizes = {"hidden_size": 384, "intermediate_size": 1536, "num_attention_heads": 6}
    return transformers.ViTModel(transformers.ViTConfig(**sizes))


def _gpt(transformers: Any) -> nn.Module:
    """The size of DistilGPT2."""
    dropouts = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    tokens = {"vocab_size": 1000, "bos_token_id": 0, "eos_token_id": 0}
    config = transformers.GPT2Config(n_layer=6, use_cache=False, **tokens, **dropouts)
    return transformers.GPT2Model(config)


def _llama(transformers: Any) -> nn.Module:
    sizes = {"hidden_size": 512, "intermediate_size": 1376, "num_attention_heads": 8}
    config = transformers.LlamaConfig(
        vocab_size=1000, num_hidden_layers=6, use_cache=False, **sizes
    )
    return transformers.LlamaModel(config)


def _t5(transformers: Any) -> nn.Module:
    return transformers.T5EncoderModel(transformers.T5Config(vocab_size=1000, dropout_rate=0.0))


def _detr(transformers: Any) -> nn.Module:
    backbone = transformers.ResNetConfig(out_features=["stage4"])
    sizes = {"encoder_layers": 3, "decoder_layers": 3}
    config = transformers.DetrConfig(backbone_config=backbone, dropout=0.0, **sizes)
    return transformers.DetrModel(config)


_IMAGES, _VOLUME, _TEXT = (2, 3, 224, 224), (1, 1, 48, 48, 48), (2, 128)
ARCHITECTURES = [
    Architecture(
        "ResNet-50",
        "transformers",
        _IMAGES,
        lambda transformers: transformers.ResNetModel(transformers.ResNetConfig()),
        _first_output,
    ),
    Architecture("EfficientNet-B0", "timm", _IMAGES, lambda t: t.create_model("efficientnet_b0")),
    Architecture("ConvNeXt-Atto", "timm", _IMAGES, lambda t: t.create_model("convnext_atto")),
    Architecture("UNet2D", "diffusers", (1, 3, 64, 64), _unet, lambda unet, x: unet(x, 10).sample),
    Architecture("SegResNet", "monai.networks.nets", _VOLUME, lambda nets: nets.SegResNet()),
    Architecture("DynUNet", "monai.networks.nets", _VOLUME, _dynunet),
    Architecture("BERT", "transformers", _TEXT, _bert, _first_output, tokens=True),
    Architecture("ViT", "transformers", (1, 3, 224, 224), _vit, _first_output),
    Architecture("GPT-2", "transformers", (1, 128), _gpt, _first_output, tokens=True),
    Architecture("Llama", "transformers", _TEXT, _llama, _first_output, tokens=True),
    Architecture("T5 encoder", "transformers", _TEXT, _t5, _first_output, tokens=True),
    Architecture("DETR", "transformers", (1, 3, 224, 224), _detr, _first_output),
]
