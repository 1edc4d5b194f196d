"""The two promises: what the last release offered still works, and what any stored still opens.

Each folder here was written by a release, and never changes. Only the last one keeps its
signatures and the examples of its manual.
"""

import inspect
import json
import pickle
import re
from pathlib import Path
from pkgutil import resolve_name

import numpy as np
import pytest

import fastnorm
from fastnorm import capi

HERE = Path(__file__).parent
LAST = HERE / "format_2"
SURFACE = json.loads((LAST / "surface.json").read_text())
NEW_DEFAULTS = {("fastnorm:moments", "axis")}  # CHANGELOG.md gives the upgrade step of each.
OPTIONAL = "distributed|numba|pandas|sklearn|torch|xarray"
X = np.cos(np.arange(2 * 4 * 5 * 3, dtype=np.float32)).reshape(2, 4, 5, 3) * 3 + 1


def each_stored(pattern):
    paths = sorted(HERE.glob(f"format_*/{pattern}"))
    return pytest.mark.parametrize("path", paths, ids=lambda path: str(path.relative_to(HERE)))


def assert_as_stored(path, results, which):
    with np.load(path.with_name("expected.npz")) as file:
        for result, stored in zip(results, list(file.values())[which], strict=True):
            np.testing.assert_allclose(result, stored, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("needs", [None, "sklearn", "torch"])
def test_calls_written_for_the_last_release_mean_the_same(needs):
    if needs:
        pytest.importorskip(needs)
    for name, released in SURFACE["python"].items():
        if next(iter(re.findall(OPTIONAL, name)), None) != needs:
            continue
        now = dict(inspect.signature(resolve_name(name)).parameters)
        places = list(now)
        for place, (argument, kind, default) in enumerate(released):
            parameter = now.pop(argument)
            if kind != "KEYWORD_ONLY":
                assert (places[place], parameter.kind.name) == (argument, kind), name
            if (name, argument) not in NEW_DEFAULTS:
                assert default in ("", repr(parameter.default)), (name, argument)
        for added in now.values():
            assert added.default is not added.empty or "VAR" in added.kind.name, (name, added)


def test_the_c_api_keeps_its_signatures_and_constants():
    for name, signature in SURFACE["c"].items():
        assert f'"{signature}"' in repr(capi.__pyx_capi__[name])
    for name, value in SURFACE["constants"].items():
        assert getattr(capi, name) == value


@each_stored("examples/*.py")
def test_the_last_manuals_examples_run(path, tmp_path, monkeypatch):
    source = path.read_text(encoding="utf-8")
    for module in re.findall(rf"^\s*(?:import|from) .*?\b({OPTIONAL})\b", source, re.MULTILINE):
        pytest.importorskip(module)
    monkeypatch.chdir(tmp_path)
    exec(compile(source, str(path), "exec"), {"__name__": "example"})


@each_stored("values.pickle")
def test_pickled_results_open(path):
    pd, _ = pytest.importorskip("pandas"), pytest.importorskip("sklearn")
    values = pickle.loads(path.read_bytes())
    options = {"activation": "silu", "sums": values["sums"]}
    results = [
        fastnorm.batch_norm(X, moments=fastnorm.merge_moments([values["moments"]] * 2)),
        fastnorm.batch_norm_backward(np.sin(X), X, values["stats"], **options).dx,
        values["grads"].dx,
    ]
    if "scaler" in values:  # from format 2 on
        table, fit = pd.DataFrame(X.reshape(-1, 3), columns=list("abc")), values["fit"]
        results.append(values["scaler"].transform(table))
        results.append(fastnorm.standardize(table, fit.mean, fit.std()))
    assert_as_stored(path, results, slice(-1))
    with pytest.raises(ValueError, match=r"^activation .*forward call"):
        fastnorm.batch_norm_backward(X, X, values["stats"])


@each_stored("model.pt")
def test_a_saved_model_opens(path, monkeypatch):
    torch = pytest.importorskip("torch")

    # The models hold layers of the saving script's own classes.
    class OwnNorm(torch.nn.LayerNorm):
        pass

    class OwnRMSNorm(torch.nn.Module):
        def forward(self, x):
            return (1 + self.weight) * x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + self.eps)

    class OwnBatchNorm(torch.nn.BatchNorm2d):
        def forward(self, x):
            return self.act(super().forward(x))

    for own in OwnNorm, OwnRMSNorm, OwnBatchNorm:
        monkeypatch.setattr(f"__main__.{own.__name__}", own, raising=False)
    model = torch.load(path, weights_only=False)
    assert_as_stored(path, [model(torch.from_numpy(X)).detach()], slice(-1, None))


@each_stored("program.pt2")
def test_an_exported_program_opens(path):
    torch = pytest.importorskip("torch")
    pytest.importorskip("fastnorm.torch")
    model = torch.export.load(path).module()
    assert_as_stored(path, [model(torch.from_numpy(X)).detach()], slice(-1, None))
