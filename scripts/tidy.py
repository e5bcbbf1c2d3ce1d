"""Runs clang-tidy on every C++ source file that is built. Exits with 1 if it finds anything.

Nearly all of its time goes on the libraries' headers, so the files of one folder and one target are
joined and checked as one. They are not included, since many checks look at the main file alone.
Arguments choose folders.
"""

import bisect
import collections
import itertools
import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
# The analyzer's default would follow each function's paths for seconds, into the libraries.
ANALYZER = ["-Xclang", "-analyzer-config", "-Xclang", "mode=shallow,max-nodes=20000"]

Group = tuple[list[Path], list[str]]  # Files, and their flags.


def groups() -> list[Group]:
    found = collections.defaultdict(list)
    seen = set()
    for entry in json.loads((ROOT / "build/compile_commands.json").read_text()):
        file = Path(entry["file"])
        if file.suffix == ".cc" and ROOT / "build" not in file.parents and file not in seen:
            seen.add(file)
            # Highway includes such a file again, once for each target.
            place = file if "foreach_target" in file.read_text() else file.parent
            found[place, entry["command"].split(" -o ")[0]].append(file)
    return [(files, shlex.split(command)[1:]) for (_, command), files in found.items()]


def tidy(file: Path, flags: list[str]) -> subprocess.CompletedProcess[str]:
    command = ["clang-tidy", f"--config-file={ROOT}/.clang-tidy", "--quiet", str(file), "--"]
    command += [*flags, *ANALYZER, "-fno-caret-diagnostics"]
    return subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)


def check(group: Group) -> bool:
    files, flags = group
    texts = [file.read_text() for file in files]
    starts = [0, *itertools.accumulate(text.count("\n") for text in texts)]

    def origin(line: re.Match[str]) -> str:
        index = bisect.bisect_left(starts, int(line[1])) - 1
        return f"{files[index]}:{int(line[1]) - starts[index]}"

    with tempfile.NamedTemporaryFile("w", suffix=".cc") as joined:
        print(*texts, sep="", file=joined, flush=True)
        done = tidy(Path(joined.name) if len(files) > 1 else files[0], flags)
    if len(files) > 1 and "clang-diagnostic-error" in done.stdout:  # Two private names clash.
        print(f"clang-tidy: checking the files of {files[0].parent} one by one", flush=True)
        results = [check(([file], flags)) for file in files]
        return all(results)
    if done.returncode != 0:
        print(re.sub(rf"{re.escape(joined.name)}:(\d+)", origin, done.stdout), flush=True)
    return done.returncode == 0


if __name__ == "__main__":
    folders = [Path(each).resolve() for each in sys.argv[1:] or [str(ROOT)]]
    chosen = [each for each in groups() if any(map(each[0][0].is_relative_to, folders))]
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        passed = list(pool.map(check, sorted(chosen, key=lambda each: -len(each[0]))))
    sys.exit(not all(passed))
