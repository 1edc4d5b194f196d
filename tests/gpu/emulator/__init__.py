"""Runs CUDA source on the CPU.

It checks arithmetic, indexing, barriers and shuffles. It knows nothing of speed, ordering between
blocks, NVRTC's code or a device's own exp and erf.
"""

import ctypes
import hashlib
import os
import platform
import re
import subprocess
import tempfile
import threading
from pathlib import Path

HERE = Path(__file__).parent
CACHE = HERE.parents[2] / "build" / "emulator"
FLAGS = "-std=c++17 -shared -fPIC -fvisibility=hidden -ffp-contract=off -fno-strict-aliasing -w"
SANITIZERS = "-O1 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all"
FORWARD, REVERSED = 0, 1  # a larger schedule seeds a shuffle of blocks, warps and lanes

_one_launch_at_a_time = threading.RLock()


class KernelFault(AssertionError):
    """A launch that a device would refuse, hang on or get wrong."""


def is_sanitized():
    """Whether this process has the sanitizers' runtime, and so builds with them."""
    return "libasan" in os.environ.get("LD_PRELOAD", "")


def sanitized_environment():
    """The environment for a child process whose kernels run under ASan and UBSan."""
    runtimes = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")
    ]
    return os.environ | {
        "LD_PRELOAD": " ".join(runtimes),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0",
    }


def build(code):
    """The path of a library made from `code` and the scheduler; cached by their contents."""
    compiler = "g++" if is_sanitized() else os.environ.get("CXX", "c++")
    command = f"{compiler} {FLAGS} {SANITIZERS if is_sanitized() else '-O2'}".split()
    sources = [path.read_text() for path in sorted([*HERE.glob("*.h"), *HERE.glob("*.cpp")])]
    key = hashlib.sha256(repr([platform.machine(), command, code, sources]).encode()).hexdigest()
    library = CACHE / f"{key[:20]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=CACHE) as folder:
            source, output = Path(folder, "kernels.cpp"), Path(folder, "kernels.so")
            source.write_text(code)
            inputs = [f"-I{HERE}", source, HERE / "scheduler.cpp"]
            environment = {k: v for k, v in os.environ.items() if k != "LD_PRELOAD"}
            subprocess.run([*command, *inputs, "-o", output], check=True, env=environment)
            output.replace(library)
    return library


class Module:
    """The kernels `names` of `source`, with the constants of `namespace variant` as variables."""

    def __init__(self, source, names):
        self.variables = sorted(set(re.findall(r"variant::(\w+)", source)) - {"resident"})
        declared = "".join(f"int {name};" for name in self.variables)
        assigned = "".join(f"variant::{name} = *values++;" for name in self.variables)
        exposed = ", ".join(f"emulator::expose<{name}>()" for name in names)
        code = f"""#include "device.h"
            namespace variant {{ {declared} }}
            {source}
            #pragma GCC visibility push(default)
            extern "C" void choose_variant(const int* values) {{ {assigned} }}
            extern "C" {{ emulator::Kernel kernels[] = {{{exposed}}}; }}
            #pragma GCC visibility pop
        """
        self.library = ctypes.CDLL(str(build(code)))
        self.library.launch.restype = ctypes.c_char_p
        self.library.launch.argtypes = [*[ctypes.c_void_p] * 2, ctypes.c_longlong]
        exposed = (ctypes.c_void_p * len(names)).in_dll(self.library, "kernels")
        self.kernels = dict(zip(names, exposed, strict=True))

    def launch(
        self, name, blocks, block, arguments, shared_bytes=0, schedule=FORWARD, ends=0, constants=()
    ):
        """`arguments` is as the driver takes it: the address of each argument's address."""
        values = [constants[variable] for variable in self.variables]
        with _one_launch_at_a_time:
            self.library.choose_variant((ctypes.c_int * len(values))(*values))
            fault = self.library.launch(
                self.kernels[name], arguments, blocks, *block, shared_bytes, schedule, ends
            )
        if fault:
            raise KernelFault(f"{name}: {fault.decode()}")
