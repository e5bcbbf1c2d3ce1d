"""Reads the code for every architecture: no spills, 128-bit loads, and a short enough hot loop.

It needs no GPU. The targets come from an H100, whose memory delivers a 16-bit element for about
every 17 instructions that it can issue. An argument names another build to read, such as the
module in a wheel.
"""

import dataclasses
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from scoreboard import ROOT, Scoreboard

BUILT = ROOT / "build/kernels/cuda/libgradwatch_cuda_kernels.a"
LIBRARY = Path(sys.argv[1]) if sys.argv[1:] else BUILT


@dataclasses.dataclass
class Loop:
    instructions: list[str]

    def count(self, pattern: str) -> int:
        return sum(bool(re.search(pattern, line)) for line in self.instructions)


def cuobjdump(*flags: str) -> str:
    folders = [str(path) for path in Path(sys.prefix).glob("lib/*/site-packages/nvidia/*/bin")]
    path = os.pathsep.join([*folders, os.environ["PATH"]])
    command = [shutil.which("cuobjdump", path=path) or "cuobjdump", *flags]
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
        if loads < 4 or not loop.count(r"\bFFMA\b"):
            continue
        pairs = loop.count(r"\bIDP\.2A")
        if pairs == 0:
            found["fp32"] = loop, 4 * loads
        elif pairs == 4 * loads:
            found["fp16" if loop.count(r"HADD2\.F32") else "bf16"] = loop, 8 * loads
    return found


def measure_architecture(board: Scoreboard, sm: str) -> None:
    usage = cuobjdump("-arch", sm, "-res-usage")
    local = [int(size) for size in re.findall(r"(?:STACK|LOCAL):(\d+)", usage)]
    board.note(f"{sm}: most registers", max(map(int, re.findall(r"REG:(\d+)", usage))))
    board.at_most(f"{sm}: bytes of stack or local memory", max(local), 0)
    sass = cuobjdump("-arch", sm, "-sass")
    board.at_most(f"{sm}: spill instructions", len(re.findall(r"\b(?:LDL|STL)\b", sass)), 0)
    atomics = re.findall(r"\b(?:ATOM|RED)\w*\.\S*F(?:16|32|64)", sass)
    board.at_most(f"{sm}: float atomics", len(atomics), 0)
    board.holds(
        f"{sm}: that covers the update kernel", "UpdateKernel" in usage and "UpdateKernel" in sass
    )
    (function,) = [part for part in sass.split("Function :") if "SummarizeKernel" in part[:300]]
    loops = hot_loops(function)
    narrow = sum(
        loop.count(r"\bLD[GS]?\b") - loop.count(r"LDG.*\.128") for loop, _ in loops.values()
    )
    board.at_most(f"{sm}: loads of less than 128 bits in the hot loops", narrow, 0)
    most = 14 if sm == "sm_80" else 12
    for name, target in (("bf16", most), ("fp16", most), ("fp32", 20)):
        loop, elements = loops[name]
        each = len(loop.instructions) / elements
        board.at_most(f"{sm}, {name}: instructions per element", each, target)


def measure(board: Scoreboard) -> None:
    if not BUILT.exists() and LIBRARY == BUILT:
        board.skip("the CUDA machine code", "built without nvcc")
        return
    found = {int(number) for number in re.findall(r"\.sm_(\d+)\.cubin", cuobjdump("-lelf"))}
    board.holds("there is machine code to read", bool(found))
    for number in sorted(found):
        measure_architecture(board, f"sm_{number}")


if __name__ == "__main__":
    Scoreboard.run(measure)
