"""The names under which a job reports."""

import contextlib
import dataclasses
import sys
import warnings
from pathlib import Path

from gradwatch import _core


@dataclasses.dataclass(frozen=True)
class Identity:
    job: str
    attempt: str
    key: str

    @staticmethod
    def new(job: str | None) -> "Identity":
        return Identity(*_core.new_attempt(job, _program()))


def _program() -> str:
    script = Path(sys.argv[0] if sys.argv else "")
    stem = script.parent.name if script.stem == "__main__" else script.stem
    if stem == "default_worker" and "ray" in sys.modules:  # Every Ray worker runs that script.
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            return _ray_run()
    return "python" if stem in ("", "-", "-c") else stem


def _ray_run() -> str:
    """Tune's trial, Train's run, or Ray's job. Outside its workers, each raises or gives None."""
    with contextlib.suppress(Exception):
        context = sys.modules["ray.tune"].get_context()
        if trial := context.get_trial_id():
            return f"{context.get_experiment_name()}-{trial}"
    with contextlib.suppress(Exception):
        if run := sys.modules["ray.train"].get_context().get_experiment_name():
            return str(run)
    with contextlib.suppress(Exception):
        return f"ray-{sys.modules['ray'].get_runtime_context().get_job_id()}"
    return "ray"
