"""The README and the guide do what they show. tests/packages runs their commands for installing."""

import re
import shlex
import sys
from pathlib import Path

import pytest

from harness import ROOT, run
from harness.daemon import BINARY, gradwatch
from harness.manual import HOME, Shell, assert_shown, blocks_of, commands_of, read, section_of
from harness.monitoring import Receiver

GUIDE = "docs/guide.md"
WITH_DDP = """
torch.distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(model)
first_step = 0
"""


@pytest.fixture(autouse=True)
def _as_a_reader(monkeypatch):
    monkeypatch.setenv("PATH", f"{Path(BINARY).parent}:{Path(sys.executable).parent}", prepend=":")
    monkeypatch.setenv("PET_LOCAL_ADDR", "127.0.0.1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.delenv("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD", raising=False)  # PyTorch warns of it.
    monkeypatch.delenv("GRADWATCH_JOB")


def first_script():
    return next(each for each in blocks_of(GUIDE) if each.label == "train.py")


def assert_can_be_pasted(printed):
    """From any folder, each printed command explains the incident that it was printed for."""
    commands = set(re.findall(r"etails: (gradwatch explain (\w+).*)", printed))
    assert commands
    for command, start_of_id in commands:
        assert f"  id       {start_of_id}" in Shell(Path("/")).run(command)


@pytest.mark.timeout(600)
def test_the_guide_from_top_to_bottom(folder, monkeypatch):
    pytest.importorskip("transformers")
    (folder / "ddp.py").write_text(first_script().text.replace("first_step = 0\n", WITH_DDP))
    installing = [each for each in section_of(GUIDE, "Install") if each.language == "sh"]
    blocks = [it for it in blocks_of(GUIDE) if it.label != "cluster" and it not in installing]
    shell = Shell(folder)
    with Receiver() as receiver:
        monkeypatch.setenv("WEBHOOK_URL", receiver.url)
        printed = "".join(map(shell.follow, blocks))
    (post,) = receiver.posts
    assert_can_be_pasted(f"{printed}\nDetails: {post['details']}")
    assert post["first_step"] == 50 and "length" in (folder / "report.html").read_text()


def test_the_readme(folder):
    """Its `make demo` runs in a copy of the few files that it needs, with this build."""
    making, demo, attaching = blocks_of("README.md")
    (make_demo, _), (make_test, _) = commands_of(making)
    assert "-m pytest" in run(*shlex.split(make_test), "--dry-run", cwd=ROOT)

    run("cp", "-r", *(ROOT / each for each in ("Makefile", "examples", "docs", "shim")), folder)
    (folder / ".venv").symlink_to(sys.prefix)
    (folder / "build").mkdir()
    shell = Shell(folder)
    printed = shell.run(make_demo.replace("make", "make --old-file=configure MAKE=true"))
    assert_shown(demo.text, printed.replace(str(folder), HOME))
    assert (folder / "build/report.html").exists()
    assert_can_be_pasted(printed)

    shell.follow(first_script())
    shell.follow(attaching)


@pytest.mark.parametrize("where", ["--data", "--archive"])
def test_a_printed_command_can_be_pasted_whatever_the_names(folder, monkeypatch, where):
    monkeypatch.setenv("GRADWATCH_JOB", "-it's $(a) job; #1")
    done = gradwatch(
        *("run", "--attach", "--http=127.0.0.1:0", where, 'Bo\'s "run" $HOME *', "--"),
        *(sys.executable, "-c", first_script().text),
        cwd=folder,
    )
    assert_can_be_pasted(done.stderr)


def test_each_example_in_the_help_is_understood(folder):
    commands = re.findall(r"^  (\w+)  +[A-Z]", gradwatch("--help").stdout, re.M)
    assert len(commands) == 11
    for command in commands:
        examples = re.findall(
            r"^  (?:path=\$\()?gradwatch ([^)\n]*)", gradwatch(command, "--help").stdout, re.M
        )
        assert examples, command
        for example in examples:
            # These would start a daemon, or reach for a host. Their flags must be in the help.
            if command in ("serve", "run", "view") or "://" in example:
                flags = re.findall(r"--[a-z-]+", example.split(" -- ")[0])
                options = gradwatch(command, "--help").stdout.split("Example")[0]
                assert all(each in options for each in flags), example
            else:
                done = gradwatch(*shlex.split(example), check=False, cwd=folder)
                assert "gradwatch: " in done.stderr and "--help" not in done.stderr, example


def test_every_link_leads_somewhere():
    for path in [*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")]:
        for target, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", path.read_text()):
            linked = path.parent / target if target else path
            assert linked.exists(), (path, target)
            headings = re.findall(r"^#+ (.+)", linked.read_text(), re.M) if anchor else [""]
            slugs = [re.sub(r"[^\w -]", "", each).lower().replace(" ", "-") for each in headings]
            assert anchor in slugs, (path, target, anchor)


def test_each_section_of_the_runbook_begins_with_what_to_do():
    beginnings = re.findall(r"^## .*\n\n(.{11})", read("docs/runbook.md"), re.M)
    assert set(beginnings) == {"**Do now.**"}
