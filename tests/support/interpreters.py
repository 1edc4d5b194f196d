"""Runs code in a new Python process, on the package under test or on the wheel in dist/."""

import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import textwrap
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import pytest

import fastnorm
from fastnorm._cpu import threads

ROOT = Path(__file__).parents[2]
HANG_SECONDS = 600
SETTINGS = ("OMP_NUM_THREADS", "OMP_THREAD_LIMIT", "OMP_DYNAMIC", "FASTNORM_ISA", "PYTHONPATH")


def execute(*command, cwd=None, **variables):
    """The output of a command that must succeed. If it hangs, its forked children end with it."""
    inherited = {name: value for name, value in os.environ.items() if name not in SETTINGS}
    with (
        tempfile.TemporaryDirectory() as elsewhere,
        subprocess.Popen(
            command,
            cwd=cwd or elsewhere,
            env=inherited | {name: str(value) for name, value in variables.items()},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        ) as process,
    ):
        try:
            output, errors = process.communicate(timeout=HANG_SECONDS)
        except BaseException:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            raise
    if process.returncode:
        raise ChildProcessError(f"exit status {process.returncode}\n{output}{errors}")
    return output


class Checkout:
    executable = sys.executable
    search_path = fastnorm.get_include()

    def command(self, *arguments, also=(), **options):
        """Run Python with these arguments, and the folders `also` on its path."""
        path = os.pathsep.join(map(str, [*also, self.search_path]))
        return execute(self.executable, *arguments, **{"PYTHONPATH": path} | options)

    def run(self, *parts, **options):
        """Run these pieces of source as one script."""
        return self.command("-c", "\n".join(map(textwrap.dedent, parts)), **options)

    def cythonize(self, source):
        """Compile a .pyx file to a module beside it."""
        self.command("-m", "Cython.Build.Cythonize", "-i", source, cwd=source.parent, CFLAGS="-O0")


class Wheel(Checkout):
    """A new environment that holds the wheel and NumPy. It borrows the test tools from this one."""

    search_path = sysconfig.get_path("platlib")

    @cached_property
    def file(self):
        (wheel,) = ROOT.glob("dist/*.whl")
        return wheel

    @cached_property
    def executable(self):
        self.folder = tempfile.TemporaryDirectory()
        python = Path(self.folder.name, "bin/python")
        execute(sys.executable, "-m", "venv", self.folder.name)
        execute(python, "-m", "pip", "install", self.file)
        return python


CHECKOUT, WHEEL = Checkout(), Wheel()

each_installation = pytest.mark.parametrize(
    "python",
    [
        pytest.param(CHECKOUT, id="checkout"),
        pytest.param(WHEEL, id="wheel", marks=pytest.mark.dist),
    ],
)
needs_threads = pytest.mark.skipif(
    sys.platform != "linux" or not threads.openmp_version,
    reason="needs OpenMP, and Linux to count threads",
)
