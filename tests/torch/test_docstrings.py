"""Every public name has a docstring whose examples run."""

import doctest

import pytest
import torch

import fastnorm.torch
from fastnorm.torch import functional

PUBLIC = {
    f"{module.__name__}.{name}": getattr(module, name)
    for module in (fastnorm.torch, functional)
    for name in module.__all__
    if name not in ("functional", "Report")
}


@pytest.mark.parametrize("name", PUBLIC)
def test_the_examples_run(name):
    names = {"torch": torch, "fastnorm": fastnorm}
    docstrings = doctest.DocTestFinder().find(PUBLIC[name], name, globs=names)
    results = [doctest.DocTestRunner().run(docstring) for docstring in docstrings]
    assert sum(result.attempted for result in results) > 0
    assert sum(result.failed for result in results) == 0
