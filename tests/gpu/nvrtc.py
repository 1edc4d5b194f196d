"""Compiles a variant as fastnorm does for a device, without one, and reads its machine code."""

import re
import subprocess
import tempfile
from dataclasses import dataclass
from functools import cache, cached_property
from importlib import metadata
from typing import NamedTuple

from fastnorm._gpu import compiler


class Instruction(NamedTuple):
    opcode: str
    target: int | None  # the index of the instruction that a conditional branch goes to

    @property
    def is_float64(self):
        return bool(re.match(r"D(ADD|MUL|FMA|SETP|MNMX)|\S*(F64|64H)", self.opcode))


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str = ""
    log: str = ""

    def figure(self, pattern):
        return max(map(int, re.findall(pattern, self.log)))

    @property
    def registers(self):
        return self.figure(r"Used (\d+) registers")

    @property
    def local_bytes(self):
        """Spills, and any array that did not stay in registers."""
        return self.figure(r"(\d+) bytes (?:stack frame|spill)")

    @cached_property
    def listing(self):
        """It takes over a second, so what the PTX can tell is read from that."""
        (tool,) = [f.locate() for f in metadata.files("nvidia-cuda-nvdisasm") if f.match("bin/*")]
        with tempfile.NamedTemporaryFile() as file:
            file.write(self.cubin + b"\0")  # CuPy drops the last byte, as if it ended a string.
            file.flush()
            return subprocess.check_output([tool, "--print-code", file.name], text=True)

    @cached_property
    def instructions(self):
        """Up to the last exit. After it come only the subroutines for rare operands."""
        labels, found = {}, []
        for line in self.listing.splitlines():
            if label := re.match(r"(\.L_x_\d+):", line):
                labels[label[1]] = len(found)
            elif text := re.match(r"\s+/\*\w+\*/\s+(@\S+\s+)?([\w.]+)(?:.*\((\.L_x_\d+))?", line):
                guard, opcode, label = text.groups()
                found.append((opcode, label if guard or opcode == "BRA.U" else None))
        end = max(i for i, (opcode, _) in enumerate(found) if opcode == "EXIT") + 1
        return [
            Instruction(opcode, labels[label] if label and "BRA" in opcode else None)
            for opcode, label in found[:end]
        ]

    def access_sizes(self, instruction):
        """The bytes that each global "ld" or "st" moves."""
        accesses = re.findall(rf"\b{instruction}\.global\S*?(?:\.v(\d))?\.[a-z](\d+)\s", self.ptx)
        return [int(lanes or 1) * int(bits) // 8 for lanes, bits in accesses]


def compile_source(source, name, architecture):
    from cupy.cuda import nvrtc

    options = (*compiler.compiler_options(), f"-arch={architecture}", "--ptxas-options=-v")
    with compiler.compiled_program(source, name, options) as program:
        ptx, log = nvrtc.getPTX(program).decode(), nvrtc.getProgramLog(program)
        return Compiled(nvrtc.getCUBIN(program), ptx, log)


@cache
def compile_kernel(kernel, architecture="sm_90"):
    for source in compiler.sources_of(kernel.name, kernel.constants):
        compiled = compile_source(source, kernel.name, architecture)
        if compiled.local_bytes == 0:
            break
    return compiled
