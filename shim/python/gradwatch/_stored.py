"""A stored run, for a notebook. It reads through the `gradwatch` command, and needs no PyTorch."""

import html
import json
import os
import shutil
import subprocess
import sysconfig
import warnings
from collections.abc import Sequence
from typing import Any

from gradwatch._record import Record

_Path = str | os.PathLike[str]
_TEXT = {
    "job",
    "attempt",
    "kind",
    "tensor",
    "dtype",
    "verdict",
    "safe_attempt",
    "owner",
    "name",
    "notes",
}
_FLAGS = {"overflow", "applied", "partial"}


def _run(*arguments: str) -> str:
    beside_python = sysconfig.get_path("scripts")
    program = shutil.which("gradwatch", path=beside_python) or shutil.which("gradwatch")
    if program is None:
        raise FileNotFoundError("the gradwatch command is not on PATH")
    done = subprocess.run([program, *arguments], capture_output=True, encoding="utf-8")
    if done.returncode != 0:
        raise ValueError(done.stderr.strip())
    if done.stderr:  # Which ranks are missing, or what could not be read.
        warnings.warn(done.stderr.strip(), stacklevel=2)
    return done.stdout


def _rows(*arguments: str) -> list[dict[str, Any]]:
    return [
        json.loads(line) for line in _run("export", "--format=jsonl", *arguments).split("\n")[:-1]
    ]


def load(
    data: _Path | Sequence[_Path] | None = None,
    job: str | None = None,
    attempt: str | None = None,
    *,
    archive: _Path | None = None,
    owner: str | None = None,
) -> "Run":
    """Opens a job's stored data, with all of its attempts.

    Args:
        data: A data folder, or a list of several nodes' folders. By default, the daemon's own.
        job: The job's name. By default, the latest job.
        attempt: An attempt's name, to open only that attempt.
        archive: A folder, or `s3://BUCKET/PREFIX`. With no `data`, `GRADWATCH_ARCHIVE` by default.
        owner: Whose job it is. In an archive, this user by default.
    """
    folders = [] if data is None else [data] if isinstance(data, (str, os.PathLike)) else data
    flags = [f"--data={os.path.expanduser(folder)}" for folder in folders]
    given = {"attempt": attempt, "archive": archive and os.path.expanduser(archive), "owner": owner}
    flags += [f"--{name}={value}" for name, value in given.items() if value is not None]
    attempts = _rows("--attempts", *flags, *([] if job is None else [f"--job={job}"]))
    if not attempts:
        raise ValueError("gradwatch: no data: no job has reported")
    if owner is None and attempts[-1]["owner"] is not None:
        flags.append(f"--owner={attempts[-1]['owner']}")
    return Run(attempts[-1]["job"], flags)


class Run:
    """A job's stored data. Each use reads the store again, so a Run follows a running job."""

    def __init__(self, job: str, flags: list[str]) -> None:
        self.job = job
        self._flags = [*flags, f"--job={job}"]

    def steps(self) -> Any:
        """A pandas frame with a row for each step, as `gradwatch export` gives it."""
        return self._frame()

    def tensors(self, kind: str = "grad", glob: str | None = None, rank: int | None = None) -> Any:
        """A pandas frame with a row for each tensor of each kept step."""
        flags = ["--updates"] if kind == "update" else [f"--kind={kind}"]
        flags += [] if rank is None else [f"--rank={rank}"]
        return self._frame(*flags, *([] if glob is None else [glob]))

    def scalars(self) -> Any:
        """A pandas frame with a row for each value of the job's own scalars."""
        return self._frame("--scalars")

    def notes(self) -> Any:
        """A pandas frame with a row for each rank's notes on each step."""
        return self._frame("--notes")

    @property
    def incidents(self) -> list[Record]:
        found: list[Record] = json.loads(
            _run("incidents", "--json", *self._flags), object_hook=Record
        )
        return found

    @property
    def safe_step(self) -> int | None:
        """The latest attempt's safe step: its last step if no harm stands, None if none is safe."""
        step: int | None = _rows("--attempts", *self._flags)[-1]["safe_step"]
        return step

    def _frame(self, *flags: str) -> Any:
        try:
            import pandas
        except ImportError as error:
            raise ImportError("gradwatch's frames need pandas: pip install pandas") from error
        rows = _rows(*flags, *self._flags)
        if not rows:  # CSV has a header even then.
            header = _run("export", *flags, *self._flags).splitlines()[0]
            return pandas.DataFrame(columns=header.split(","))
        frame = pandas.DataFrame(rows)
        for name in set(frame.columns) - _TEXT - _FLAGS:
            if frame[name].dtype.kind not in "iuf":  # It has "NaN", "Infinity" or nothing.
                frame[name] = frame[name].astype(float)
        return frame

    def __repr__(self) -> str:
        latest = _rows("--attempts", *self._flags)[-1]
        return f"<gradwatch run {self.job!r}: {latest['verdict']} at step {latest['step']}>"

    def _repr_html_(self) -> str:
        page = html.escape(_run("report", *self._flags))
        style = "width: 100%; height: 900px; border: 0"
        return f'<iframe sandbox="allow-scripts" style="{style}" srcdoc="{page}"></iframe>'
