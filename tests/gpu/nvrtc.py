"""Compiles a variant as CuPy would for a device, without one."""

import re
from dataclasses import dataclass
from functools import cache

from fastnorm._gpu import compiler

# What CuPy adds to a RawModule's own options.
CUPY_OPTIONS = ("-ftz=true", "--device-as-default-execution-space")


@dataclass(frozen=True)
class Compiled:
    ptx: str
    log: str

    def figure(self, pattern):
        return max(map(int, re.findall(pattern, self.log)))

    @property
    def registers(self):
        return self.figure(r"Used (\d+) registers")

    @property
    def local_bytes(self):
        """Spills, and any array that did not stay in registers."""
        return self.figure(r"(\d+) bytes (?:stack frame|spill)")

    def access_sizes(self, instruction):
        """The bytes that each global "ld" or "st" moves."""
        accesses = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", self.ptx)
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]


def compile_source(source, name, architecture):
    from cupy.cuda import nvrtc

    options = [*compiler.compiler_options(), *CUPY_OPTIONS, f"-arch={architecture}"]
    program = nvrtc.createProgram(source, "kernels.cu", [], [])
    try:
        nvrtc.addNameExpression(program, name)
        try:
            nvrtc.compileProgram(program, [*options, "--ptxas-options=-v"])
        except nvrtc.NVRTCError as error:
            raise AssertionError(nvrtc.getProgramLog(program)) from error
        return Compiled(nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program))
    finally:
        nvrtc.destroyProgram(program)


@cache
def compile_kernel(kernel, architecture="sm_90"):
    for source in compiler.sources_of(kernel.name, kernel.constants):
        compiled = compile_source(source, kernel.name, architecture)
        if compiled.local_bytes == 0:
            break
    return compiled
