"""Converted pretrained models are as close to float64 as torch's are, within a factor of two."""

import copy
import math

import pytest

pytestmark = pytest.mark.models
torch = pytest.importorskip("torch")

import fastnorm.torch  # noqa: E402

SENTENCES = [
    "The ferry left the harbour an hour before the storm arrived.",
    "Add the flour slowly, and keep stirring.",
    "Nobody at the meeting could say why the numbers for March were so much lower than expected.",
    "Good morning!",
]


def resnet(transformers):
    from skimage import data

    model = transformers.AutoModelForImageClassification.from_pretrained("microsoft/resnet-50")
    photos = (data.astronaut(), data.chelsea(), data.coffee(), data.rocket())
    crops = torch.stack([torch.tensor(photo[50:274, 130:354]) for photo in photos])
    pixels = (crops.permute(0, 3, 1, 2).contiguous() / 255 - 0.45) / 0.225
    return model, {"pixel_values": pixels, "labels": torch.tensor([834, 285, 967, 657])}


def resnet_channels_last(transformers):
    model, inputs = resnet(transformers)
    inputs["pixel_values"] = inputs["pixel_values"].to(memory_format=torch.channels_last)
    return model.to(memory_format=torch.channels_last), inputs


def wav2vec2(transformers):
    model = transformers.AutoModelForCTC.from_pretrained(
        "facebook/wav2vec2-base-960h",
        layerdrop=0.0,
        apply_spec_augment=False,
        attention_dropout=0.0,
    )
    # Two voice-like sounds: harmonics of a gliding pitch, in syllables, over noise.
    t = torch.arange(24000) / 16000
    phase = 2 * math.pi * torch.tensor([[110], [190]]) * (t + 0.1 * t**2)
    voice = sum(torch.sin(k * phase) / k for k in range(1, 20)) * torch.sin(4 * math.pi * t) ** 2
    sound = voice + 0.05 * torch.randn_like(voice)
    return model, {"input_values": sound / sound.std(), "labels": torch.randint(4, 32, (2, 8))}


def minilm(transformers):
    name = "sentence-transformers/all-MiniLM-L6-v2"
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    model = transformers.AutoModel.from_pretrained(name, add_pooling_layer=False)
    return model, dict(tokenizer(SENTENCES, padding=True, return_tensors="pt"))


def flat(tensors):
    return torch.cat([tensor.detach().double().flatten() for tensor in tensors])


def results(model, inputs):
    """What evaluation gives, and then one training step."""
    inputs = {k: v.to(model.dtype) if v.is_floating_point() else v for k, v in inputs.items()}
    output = "logits" if "labels" in inputs else "last_hidden_state"
    with torch.no_grad():
        found = {"evaluation output": flat([model.eval()(**inputs)[output]])}
    step = model.train()(**inputs)
    (step.loss if "labels" in inputs else step[output].sin().mean()).backward()
    found["training output"] = flat([step[output]])
    found["gradients"] = flat(p.grad for p in model.parameters() if p.grad is not None)
    if running := [value for name, value in model.named_buffers() if "running" in name]:
        found["running statistics"] = flat(running)
    return found


@pytest.mark.parametrize(
    ("load", "norms"), [(resnet, 53), (resnet_channels_last, 53), (wav2vec2, 27), (minilm, 13)]
)
def test_a_converted_model_is_as_close_to_float64_as_torchs(load, norms):
    import transformers

    torch.manual_seed(0)
    model, inputs = load(transformers)
    for layer in model.modules():
        if isinstance(layer, torch.nn.Dropout):
            layer.p = 0.0  # So that all three runs compute the same function.
    converted = fastnorm.torch.convert(copy.deepcopy(model))
    assert fastnorm.torch.report(converted).converted == norms

    exact = results(copy.deepcopy(model).double(), inputs)
    ours, theirs = results(converted, inputs), results(model, inputs)
    errors = {
        name: [float(torch.dist(run[name], value) / value.norm()) for run in (ours, theirs)]
        for name, value in exact.items()
    }
    print("relative errors of fastnorm and torch:", errors)
    assert {name: pair for name, pair in errors.items() if not pair[0] <= 2 * pair[1]} == {}
