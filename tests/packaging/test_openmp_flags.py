"""How the build asks for OpenMP. gcc stands in for Apple's clang, behind a script."""

import runpy
import shutil
import sys

import pytest

from tests.support.interpreters import ROOT

pytestmark = pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("gcc"), reason="needs gcc and its OpenMP"
)

APPLE_CLANG = """#!/bin/bash
words="$*"
[[ $words == *-fopenmp* && $words != *"-Xpreprocessor -fopenmp"* ]] && exit 1
words=${words/-Xpreprocessor/}
exec gcc ${words/-lomp/-l%s}
"""


@pytest.fixture
def flags_for(tmp_path, monkeypatch):
    """The flags that setup.py chooses, given the library that answers to -lomp."""
    setuptools = pytest.importorskip("setuptools")
    from distutils.ccompiler import new_compiler

    monkeypatch.chdir(ROOT)
    monkeypatch.setattr(setuptools, "setup", lambda **_: None)
    command = runpy.run_path("setup.py")["BuildExtensions"](setuptools.Distribution())

    def choose(runtime, setting):
        clang = tmp_path / "clang"
        clang.write_text(APPLE_CLANG % runtime)
        clang.chmod(0o755)
        command.compiler = new_compiler()
        command.compiler.set_executables(compiler_so=f"{clang} -fPIC", linker_so=f"{clang} -shared")
        monkeypatch.setenv("FASTNORM_OPENMP", setting)
        return command.openmp_flags()

    return choose


@pytest.mark.parametrize("setting", ["", "1"])
def test_apples_clang_gets_its_own_flags(setting, flags_for):
    compiling, linking = flags_for("gomp", setting)
    assert (compiling[:2], linking[-1]) == (["-Xpreprocessor", "-fopenmp"], "-lomp")


def test_without_a_runtime_the_build_is_serial_or_stops(flags_for):
    assert flags_for("absent", "") == flags_for("gomp", "0") == ([], [])
    with pytest.raises(SystemExit, match="brew install libomp"):
        flags_for("absent", "1")
