"""`help()` explains every argument, and its examples run."""

import doctest
import inspect
import re

import numpy as np
import pytest

import fastnorm
from fastnorm.compat import caffe2, mxnet, ngraph
from tests.support.interpreters import CHECKOUT

MODULES = [fastnorm, caffe2, mxnet, ngraph]
FUNCTIONS = [getattr(module, name) for module in MODULES for name in module.__all__]


@pytest.mark.parametrize("function", list(filter(inspect.isfunction, FUNCTIONS)))
def test_each_argument_is_explained_in_order(function):
    arguments = list(inspect.signature(function).parameters)
    text = inspect.getdoc(function)
    section = re.split(r"\n\w+\n-+\n", text.partition("Parameters\n----------\n")[2])[0]
    assert re.findall(r"^(\w+) : .+\n +\S", section, re.MULTILINE) == arguments
    assert ">>>" in text or not arguments


@pytest.mark.parametrize("module", MODULES, ids=lambda m: m.__name__)
def test_the_examples_run(module):
    names = {"np": np, module.__name__.rpartition(".")[2]: module}
    for name in filter(lambda name: callable(getattr(module, name)), module.__all__):
        for example in doctest.DocTestFinder().find(getattr(module, name), name, globs=names):
            assert not doctest.DocTestRunner().run(example).failed


def test_the_package_works_with_its_docstrings_stripped():
    code = "import fastnorm; print(fastnorm.rms_norm([2.0], eps=0))"
    assert CHECKOUT.command("-OO", "-c", code).strip() == "[1.]"
