"""Follows a Markdown file as its reader would: saves and edits its files, and runs its commands."""

import dataclasses
import re
import subprocess

from harness import ROOT

HOME = "/home/me"  # The folder that the docs pretend to run in.
# Ids, attempts, hosts, ports, times and measured values differ from run to run.
_VARYING = re.compile(
    r"(?<=explain )\w{6}(?= --)|(?<=  id       )\w+|\d{8}-\d{6}-\w+|(?<=rank \d on )[^,]+"
    r"|http://\S+|(?<=  when     ).*|-?\d*\.\d+(e-\d+)?|\d+(?= bad steps| GB/s)|(?<=offset=)\d+"
    r"|; \d+ bad steps in a row|(?<=^cpu      )\w+, threads: \d+"
)


@dataclasses.dataclass
class Block:
    language: str
    label: str  # The name of a file, or "cluster".
    text: str


def _blocks_in(text):
    found = re.findall(r'^```(\w*) ?(?:title=")?([\w.]*)"?\n(.*?)^```', text, re.S | re.M)
    return [Block(*each) for each in found]


def blocks_of(name):
    return _blocks_in(read(name))


def read(name):
    return (ROOT / name).read_text()


def commands_of(block):
    """Each with the output that is shown for it, or None."""
    if block.language == "sh":
        return [(line, None) for line in block.text.splitlines()]
    return re.findall(r"^\$ (.*)\n((?:(?!\$ ).*\n)*)", block.text, re.M)


def apply(diff, path):
    text = path.read_text()
    for hunk in diff.split("@@\n"):
        old, new = (
            "".join(line[1:] for line in hunk.splitlines(keepends=True) if line[0] != sign)
            for sign in "+-"
        )
        assert text.count(old) == 1, old
        text = text.replace(old, new)
    path.write_text(text)


def assert_shown(shown, printed):
    """In any order, since the job and the daemon print side by side."""
    wanted, found = (
        [" ".join(_VARYING.sub("*", line).split()) for line in text.splitlines()]
        for text in (shown, printed)
    )
    if "..." in wanted:
        assert [line for line in wanted if line not in ["...", *found]] == [], printed
    else:
        assert sorted(wanted) == sorted(found), printed


class Shell:
    """Keeps its variables and the last status from one command to the next."""

    def __init__(self, folder):
        self.folder, self.exports, self.status = folder, "", 0

    def run(self, command):
        done = subprocess.run(
            ["bash", "-c", f"set -o pipefail; {self.exports}(exit {self.status}); {command}"],
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
        )
        if command.startswith(("export ", "unset ")):
            self.exports += f"{command}; "
        self.status = done.returncode
        assert self.status in ((0, 93) if "--stop-on" in command else (0,)), done.stdout
        return done.stdout

    def follow(self, block):
        """Returns all that was printed."""
        if block.language == "diff":
            apply(block.text, self.folder / block.label)
            return ""
        if block.label:
            (self.folder / block.label).write_text(block.text)
            return ""
        all_printed = ""
        for command, shown in commands_of(block):
            all_printed += (printed := self.run(command))
            if shown is None:
                assert re.search(r"CRITICAL overflow in \w+ at step 50", printed), printed
            else:
                assert_shown(shown, printed.replace(str(self.folder), HOME))
        return all_printed


def section_of(name, heading):
    """Its blocks."""
    (text,) = re.findall(rf"^## {heading}\n(.*?)(?=^## |\Z)", read(name), re.S | re.M)
    return _blocks_in(text)
