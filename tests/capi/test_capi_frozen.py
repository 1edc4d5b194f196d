"""What compiled callers depend on. Lines may be added to capi_frozen.txt, but none may change."""

import re
from pathlib import Path

from fastnorm import capi
from fastnorm._codes import Activation, DType, Scaling
from tests.support.capi_caller import DECLARATIONS, PXD, call, capsule_name

FROZEN = Path(__file__).with_name("capi_frozen.txt").read_text().splitlines()


def interface():
    """Cython compares only types at import. The names show two arguments that swapped places."""
    for name, capsule in capi.__pyx_capi__.items():
        yield f"{name}({', '.join(DECLARATIONS[name][1])}): {capsule_name(capsule).decode()}"
    for name in filter(str.isupper, dir(capi)):
        if name != "API_VERSION":
            yield f"{name} = {getattr(capi, name)}"
    for name, fields in re.findall(r"struct (\w+):\n((?: .*\n)+)", PXD):
        yield f"struct {name}: {' '.join(fields.split())}"


def test_the_interface_is_the_frozen_one():
    assert sorted(interface()) == sorted(line for line in FROZEN if not line.startswith("#"))


def test_the_version_counts_the_additions():
    versions = [line for line in FROZEN if line.startswith("# API version")]
    assert call("api_version") == capi.API_VERSION == len(versions)


def test_every_function_is_noexcept_nogil():
    assert DECLARATIONS.keys() == capi.__pyx_capi__.keys()


def test_the_constants_are_the_drivers_codes():
    unexported = {"INT8", "INT32", "UINT32", "INT64", "UINT64", "BOOL", "NONE"}
    for member in (*DType, *Activation, *Scaling):
        assert member.name in unexported or getattr(capi, member.name) == member


def test_the_stub_lists_the_constants():
    stub = Path(capi.__file__).with_name("capi.pyi").read_text()
    assert sorted(re.findall(r"(\w+): Final", stub)) == list(filter(str.isupper, dir(capi)))
