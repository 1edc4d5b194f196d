"""What `make dist` leaves in dist/. The tests of threads and examples also run on this wheel."""

import re
import tarfile
import zipfile
from pathlib import Path

import pytest

from tests.support.interpreters import ROOT, WHEEL, execute

pytestmark = pytest.mark.dist


def sources(*patterns):
    paths = [path for pattern in patterns for path in (ROOT / "fastnorm").rglob(pattern)]
    return {str(path.relative_to(ROOT)) for path in paths}


def test_the_wheel_holds_the_package_and_no_more():
    with zipfile.ZipFile(WHEEL.file) as wheel:
        names = {name for name in wheel.namelist() if not re.search(r"/$|\.dist-info/", name)}
    libraries = {name for name in names if re.search(r"\.so\b", name)}
    assert names - libraries == sources("*.py", "*.pyi", "*.cuh", "py.typed", "capi.pxd")
    assert any("libgomp" in name for name in libraries)


def test_the_wheel_is_repaired_and_small():
    assert "manylinux" in WHEEL.file.name
    assert WHEEL.file.stat().st_size < 10**7


def test_the_sdist_holds_the_sources_and_nothing_generated():
    (file,) = ROOT.glob("dist/*.tar.gz")
    with tarfile.open(file) as sdist:
        names = {name.partition("/")[2] for name in sdist.getnames()}
    assert sources("*.py", "*.pyx", "*.px[di]", "*.h", "*.cuh") <= names
    assert [name for name in names if name.endswith((".c", ".so", ".pyc"))] == []


def test_the_tests_of_the_wheel_do_not_import_the_checkout():
    location = WHEEL.run("import fastnorm.capi; print(fastnorm.capi.__file__)")
    assert Path(location).resolve().is_relative_to(Path(WHEEL.folder.name).resolve())


def test_forward_and_backward_with_only_numpy_and_no_compiler():
    listed = execute(WHEEL.executable, "-m", "pip", "freeze")
    assert re.findall(r"^[\w-]+", listed, re.MULTILINE) == ["fastnorm-kernels", "numpy"]
    output = execute(WHEEL.executable, ROOT / "tests/smoke.py", PATH=WHEEL.executable.parent)
    assert "CuPy is not installed" in output
    assert re.search(r"OpenMP +yes", output)
