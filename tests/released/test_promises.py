"""The two promises: what a release offered still works, and what was stored with it still opens.

Each folder here was written by a release, and never changes.
"""

import inspect
import json
import pickle
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import fastnorm
from fastnorm import capi

FOLDERS = sorted(path.parent for path in Path(__file__).parent.glob("*/surface.json"))
X = np.cos(np.arange(2 * 4 * 5 * 3, dtype=np.float32)).reshape(2, 4, 5, 3) * 3 + 1

pytestmark = pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)


def offered(folder, part):
    return json.loads((folder / "surface.json").read_text())[part]


def assert_as_stored(folder, results, which):
    with np.load(folder / "expected.npz") as file:
        for result, stored in zip(results, list(file.values())[which], strict=True):
            np.testing.assert_allclose(result, stored, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("needs_torch", [False, True])
def test_calls_written_for_a_release_mean_the_same(folder, needs_torch):
    if needs_torch:
        pytest.importorskip("torch")
    for name, released in offered(folder, "python").items():
        if ("torch" in name) != needs_torch:
            continue
        now = dict(inspect.signature(resolve_name(name)).parameters)
        places = list(now)
        for place, (argument, kind, default) in enumerate(released):
            parameter = now.pop(argument)
            if kind != "KEYWORD_ONLY":
                assert (places[place], parameter.kind.name) == (argument, kind), name
            assert default in ("", repr(parameter.default)), (name, argument)
        for added in now.values():
            assert added.default is not added.empty or "VAR" in added.kind.name, (name, added)


def test_the_c_api_keeps_its_signatures_and_constants(folder):
    for name, signature in offered(folder, "c").items():
        assert f'"{signature}"' in repr(capi.__pyx_capi__[name])
    for name, value in offered(folder, "constants").items():
        assert getattr(capi, name) == value


def test_pickled_results_open(folder):
    values = pickle.loads((folder / "values.pickle").read_bytes())
    options = {"activation": "silu", "sums": values["sums"]}
    results = [
        fastnorm.batch_norm(X, moments=fastnorm.merge_moments([values["moments"]] * 2)),
        fastnorm.batch_norm_backward(np.sin(X), X, values["stats"], **options).dx,
        values["grads"].dx,
    ]
    assert_as_stored(folder, results, slice(-1))
    with pytest.raises(ValueError, match=r"^activation .*forward call"):
        fastnorm.batch_norm_backward(X, X, values["stats"])


def test_a_saved_model_opens(folder, monkeypatch):
    torch = pytest.importorskip("torch")
    # The model holds a layer of the saving script's own class.
    own = type("OwnNorm", (torch.nn.LayerNorm,), {})
    monkeypatch.setattr("__main__.OwnNorm", own, raising=False)
    model = torch.load(folder / "model.pt", weights_only=False)
    assert_as_stored(folder, [model(torch.from_numpy(X)).detach()], slice(-1, None))


def test_an_exported_program_opens(folder):
    torch = pytest.importorskip("torch")
    pytest.importorskip("fastnorm.torch")
    model = torch.export.load(folder / "program.pt2").module()
    assert_as_stored(folder, [model(torch.from_numpy(X)).detach()], slice(-1, None))
