"""Each way to install, in a new environment outside the checkout."""

import os
import re
import shutil
import site
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, needs, run
from harness.daemon import strict_json
from harness.models import place
from harness.mounts import with_mounts

pytestmark = [
    pytest.mark.timeout(1800),  # With no ccache, each builds everything.
    needs("git"),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it needs a git checkout"),
]


def install(folder, *what):
    """Returns the environment's bin. It borrows PyTorch and its neighbours, which are gigabytes."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin/pip", "install", "--no-deps", *what, cwd=folder)
    (packages,) = folder.glob("env/lib/*/site-packages")
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    return folder / "env/bin"


def assert_runs_a_job(programs, folder, prefix=()):
    shutil.copy(Path(__file__).with_name("job.py"), folder)
    launcher = [programs / "python", "-m", "torch.distributed.run", "--nproc-per-node=2"]
    job = [*launcher, "--standalone", "--local-addr=127.0.0.1", "job.py"]
    gradwatch = [*prefix, programs / "gradwatch"]
    run(*gradwatch, "run", "--http=127.0.0.1:0", "--", *job, cwd=folder)
    (incident,) = strict_json(run(*gradwatch, "incidents", "--json"))
    assert place(incident) == (3, 1, "loss", "loss")
    assert len(run(*gradwatch, "export", "--format=jsonl").splitlines()) == 5


def test_the_wheel_from_the_source_distribution_needs_no_system_grpc(folder):
    run(ROOT / "scripts/build-packages", folder / "dist")
    assert len(list(folder.glob("dist/gradwatch-*.tar.gz"))) == 1
    (wheel,) = folder.glob("dist/*manylinux*.whl")
    programs = install(folder, wheel)
    assert_runs_a_job(programs, folder)

    built = ROOT / "build/bin/gradwatch"
    ours = r"=> (\S+/lib(?:grpc|gpr|proto|absl|upb|cpp-httplib|prometheus|yaml-cpp)\S+)"
    libraries = re.findall(ours, run("ldd", built))
    hidden = with_mounts("; ".join(f"mount --bind /dev/null {path}" for path in libraries))
    assert subprocess.run([*hidden, built, "--version"], capture_output=True).returncode == 127
    shutil.rmtree(folder / "state")
    assert_runs_a_job(programs, folder, hidden)


def test_pip_installs_from_a_git_url(folder, monkeypatch):
    # A repository of the files as they are now, committed or not.
    repository = folder / "repository"
    listed = run("git", "ls-files", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    for name in listed.splitlines():
        if (ROOT / name).exists():
            (repository / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, repository / name, follow_symlinks=False)
    git = ["git", "-C", repository, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    for words in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "--message=All"]):
        run(*git, *words)
    monkeypatch.setenv("CXX", os.environ.get("CXX", "c++"))  # For ccache, like the build folder.
    programs = install(folder, f"git+file://{repository}", "--config-settings=build-dir=build")
    assert_runs_a_job(programs, folder)


def test_cmake_installs_the_command(folder):
    run("cmake", "--install", ROOT / "build", "--prefix", folder, "--component", "daemon")
    assert run(folder / "bin/gradwatch", "--version").startswith("gradwatch ")
