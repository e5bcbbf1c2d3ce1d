"""The real `gradwatch` binary, on a socket and a port of its own."""

import json
import os
import re
import signal
import subprocess
import urllib.request
from urllib.request import HTTPDefaultErrorHandler, HTTPErrorProcessor, HTTPHandler, HTTPSHandler

from harness import ROOT, eventually

BINARY = os.environ.get("GRADWATCH_BINARY", str(ROOT / "build/bin/gradwatch"))


def gradwatch(*arguments, check=True, prefix=(), **options):
    done = subprocess.run(
        [*prefix, BINARY, *map(str, arguments)],
        capture_output=True,
        text=True,
        timeout=200,
        **options,
    )
    assert not check or done.returncode == 0, done.stderr
    return done


def refusal(*arguments, **options):
    """The one line with which the command fails."""
    done = gradwatch(*arguments, check=False, **options)
    assert done.returncode > 0
    (line,) = done.stderr.splitlines()
    return line


def strict_json(text):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    return json.loads(text, parse_constant=refuse)


def get(url, context=None, text=True, **request):
    opener = urllib.request.OpenerDirector()  # With no proxy.
    opener.add_handler(HTTPSHandler(context=context) if context else HTTPHandler())
    opener.add_handler(HTTPDefaultErrorHandler())
    opener.add_handler(HTTPErrorProcessor())
    with opener.open(urllib.request.Request(url, **request), timeout=10) as response:
        return response.read().decode() if text else response.read()


class Daemon:
    def __init__(self, folder, *flags):
        folder.mkdir(exist_ok=True)
        self.address = f"unix:{folder}/socket"
        self.data = folder / "data"
        self.log = folder / "log"
        self.http = "127.0.0.1:0"
        self.flags = flags
        self.process = None

    def launch(self, prefix=(), **options):
        flags = ["--listen", self.address, "--http", self.http, "--data", self.data, *self.flags]
        with self.log.open("w") as log:
            self.process = subprocess.Popen(
                [*prefix, BINARY, "serve", *flags], stderr=log, **options
            )

    def start(self, **options):
        self.launch(**options)

        def announced():
            assert self.process.poll() is None, self.log.read_text()
            return re.search(r"connect to (.+); metrics at https?://(\S+)/", self.log.read_text())

        self.address, self.http = eventually(announced).groups()
        return self

    def __enter__(self):
        return self.start()

    def __exit__(self, *exception):
        self.stop()

    def stop(self, how=signal.SIGTERM):
        process, self.process = self.process, None
        if process is not None:
            process.send_signal(signal.SIGCONT)
            process.send_signal(how)
            status = process.wait(30)
            assert status == 0 or how == signal.SIGKILL, self.log.read_text()

    def get(self, path, **options):
        return get(f"http://{self.http}{path}", **options)

    def metric(self, name, /, **labels):
        """The value of the one series that has these labels, or None."""
        wanted = [f'{key}="{value}"' for key, value in labels.items()]
        values = [
            float(line.rsplit(" ", 1)[1])
            for line in self.get("/metrics").splitlines()
            if re.match(rf"gradwatch_{name}[{{ ]", line) and all(part in line for part in wanted)
        ]
        assert len(values) <= 1
        return values[0] if values else None

    def run(self, command, *flags):
        return gradwatch(command, "--data", self.data, *flags).stdout

    def incidents(self, *severities):
        found = strict_json(self.run("incidents", "--json"))
        return [each for each in found if not severities or each["severity"] in severities]

    def overflows(self):
        return [each for each in self.incidents() if each["kind"] == "overflow"]

    def steps(self, *flags):
        lines = self.run("export", "--format", "jsonl", *flags).splitlines()
        return [strict_json(line) for line in lines]

    def tensors(self, kind, step=0, rank=None):
        """A step's merged statistics of one kind, or one rank's, by name."""
        rows = self.steps("--tensors", *([] if rank is None else ["--per-rank"]))
        return {
            row["tensor"]: row
            for row in rows
            if (row["kind"], row["step"], row["rank"]) == (kind, step, rank)
        }
