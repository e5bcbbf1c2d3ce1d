"""Reads the compiled sm_90 code: no local memory, 128-bit loads, and a short enough hot loop.

It needs no GPU. The targets come from an H100, whose memory delivers a 16-bit element for about
every 17 instructions that it can issue.
"""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scoreboard import ROOT, Scoreboard

LIBRARY = ROOT / "build/kernels/cuda/libgradwatch_cuda_kernels.a"


@dataclasses.dataclass
class Loop:
    instructions: list[str]

    def count(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, line)) for line in self.instructions)


def cuobjdump(*flags: str) -> str:
    folders = [str(path) for path in Path(sys.prefix).glob("lib/*/site-packages/nvidia/*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    command = [shutil.which("cuobjdump", path=path) or "cuobjdump", "-arch", "sm_90", *flags]
    environment = os.environ | {"PATH": path}
    return subprocess.check_output([*command, LIBRARY], text=True, env=environment)


def loops_of(function: str) -> list[Loop]:
    """The innermost loops: from each backward branch's target to the branch."""
    code = [
        (int(a, 16), text) for a, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(.*?);", function)
    ]
    spans = [
        (int(branch[1], 16), address)
        for address, text in code
        if (branch := re.search(r"\bBRA\b.*0x([0-9a-f]+)", text)) and int(branch[1], 16) < address
    ]
    return [
        Loop([text for address, text in code if start <= address <= end])
        for start, end in spans
        if not any(start <= s and e < end for s, e in spans)
    ]


def hot_loops(function: str) -> dict[str, tuple[Loop, int]]:
    """The fast pass of each format, told by what it computes with; and its elements."""
    found = {}
    for loop in loops_of(function):
        loads = loop.count(r"LDG.*\.128")
        if loads < 4 or loop.count(r"\bD(ADD|FMA)\b"):
            continue
        pairs = loop.count(r"\bIDP\.2A")
        if pairs == 0:
            found["fp32"] = loop, 4 * loads
        elif pairs == 4 * loads:
            found["fp16" if loop.count(r"HADD2\.F32") else "bf16"] = loop, 8 * loads
    return found


def measure(board: Scoreboard) -> None:
    if not LIBRARY.exists():
        board.skip("sm_90 code", "built without nvcc")
        return
    usage = cuobjdump("-res-usage")
    local = [int(size) for size in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)]
    board.note("most registers in a kernel", max(map(int, re.findall(r"REG:(\d+)", usage))))
    board.at_most("bytes of stack or local memory", max(local), 0)
    sass = cuobjdump("-sass")
    board.at_most("spill instructions", len(re.findall(r"\b(?:LDL|STL)\b", sass)), 0)
    board.at_most("float atomics", len(re.findall(r"\b(?:ATOM|RED)\w*\.\S*F(?:16|32|64)", sass)), 0)
    (function,) = [part for part in sass.split("Function :") if "SummarizeKernel" in part[:300]]
    loops = hot_loops(function)
    for name, target in (("bf16", 12), ("fp16", 12), ("fp32", 20)):
        loop, elements = loops[name]
        narrow = loop.count(r"\bLD[GS]?\b") - loop.count(r"LDG.*\.128")
        board.at_most(f"{name}: loads of less than 128 bits in the hot loop", narrow, 0)
        board.at_most(
            f"{name}: instructions per element", len(loop.instructions) / elements, target
        )


if __name__ == "__main__":
    Scoreboard.run(measure)
