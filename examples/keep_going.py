"""Runs a job to its end: after a critical incident, it resumes without the sample that began it.

python examples/keep_going.py DATA_FOLDER COMMAND...

The job finds its checkpoint in $RESUME_FROM, and the notes of the samples to leave out in $SKIP.
"""

import json
import os
import subprocess
import sys

STOPPED = 93


def blamed(data: str) -> set[str]:
    listed = subprocess.check_output(["gradwatch", "incidents", "--data", data, "--json"])
    critical = (each for each in json.loads(listed) if each["severity"] == "critical")
    return {each["origin"]["notes"] for each in critical if each["origin"]["notes"]}


def keep_going(data: str, command: list[str]) -> int:
    run = ["gradwatch", "run", "--data", data, "--resume", "--stop-on", "critical", "--", *command]
    skip: set[str] = set()
    while (status := subprocess.call(run, env=os.environ | {"SKIP": " ".join(skip)})) == STOPPED:
        if blamed(data) <= skip:  # With nothing new to leave out, it would fail in the same way.
            break
        skip |= blamed(data)
        print("\nstarting again, without", *skip, file=sys.stderr)
    return status


if __name__ == "__main__":
    sys.exit(keep_going(sys.argv[1], sys.argv[2:]))
