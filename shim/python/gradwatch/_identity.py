"""The names under which a job reports."""

import dataclasses
import os
import secrets
import sys
import time
from pathlib import Path


@dataclasses.dataclass(frozen=True)
class Identity:
    job: str
    attempt: str
    key: str

    @staticmethod
    def new(job: str | None) -> "Identity":
        # From the system's randomness, so that the job's own generators stay untouched.
        started = time.strftime("%Y%m%d-%H%M%S", time.gmtime())
        return Identity(
            job or _default_job(), f"{started}-{secrets.token_hex(2)}", secrets.token_hex(16)
        )


def _default_job() -> str:
    if job := os.environ.get("GRADWATCH_JOB"):
        return job
    for name, number in (
        ("SLURM_JOB_NAME", "SLURM_JOB_ID"),
        ("PBS_JOBNAME", "PBS_JOBID"),
        ("LSB_JOBNAME", "LSB_JOBID"),
    ):
        if os.environ.get(number):
            return "-".join(filter(None, (os.environ.get(name), os.environ[number])))
    script = Path(sys.argv[0] if sys.argv else "")
    stem = script.parent.name if script.stem == "__main__" else script.stem
    return stem if stem and not stem.startswith("-") else "python"
