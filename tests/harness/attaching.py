"""Runs a script under `--attach`."""

import json
import sys

from harness.daemon import gradwatch


def run(folder, *flags, script, **options):
    return gradwatch(
        *("run", "--attach", "--data", folder / "data", "--http=127.0.0.1:0", *flags, "--"),
        *(sys.executable, "-c", script),
        check=False,
        cwd=folder,
        **options,
    )


def steps(folder):
    rows = gradwatch("export", "--data", folder / "data", "--format=jsonl").stdout
    return [json.loads(row) for row in rows.splitlines()]


def incidents(folder):
    return json.loads(gradwatch("incidents", "--data", folder / "data", "--json").stdout)


def kinds(folder):
    return [each["kind"] for each in incidents(folder)]
