"""Each way to install, in a new environment outside the checkout."""

import os
import shlex
import shutil
import site
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from harness import ROOT, needs, run
from harness.daemon import strict_json
from harness.manual import Shell, commands_of, section_of
from harness.models import place
from harness.mounts import hiding_what_the_wheel_bundles, with_mounts

pytestmark = [
    pytest.mark.timeout(1800),  # With no ccache, each builds everything.
    needs("git"),
    pytest.mark.skipif(not (ROOT / ".git").exists(), reason="it needs a git checkout"),
]


WHEEL, FROM_GIT = (
    [shlex.split(command) for command, _ in commands_of(block)]
    for block in section_of("docs/guide.md", "Install")[:2]
)


def install(folder, pip, *arguments):
    """Returns the environment's bin. It borrows PyTorch and its neighbours, which are gigabytes."""
    run(sys.executable, "-m", "venv", folder / "env")
    run(folder / "env/bin" / pip, *arguments, cwd=folder)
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


def assert_follows_the_guide(programs, folder, monkeypatch):
    """Its first script, with nothing but the installation on PATH."""
    with monkeypatch.context() as patch:
        patch.setenv("PATH", f"{programs}:/usr/bin:/bin")
        patch.delenv("GRADWATCH_JOB")
        for block in section_of("docs/guide.md", "Watch a script")[:2]:
            Shell(folder).follow(block)


def assert_attaches(programs, folder):
    """By the flag, and by the variable alone."""
    script = (
        "import torch; model = torch.nn.Linear(1, 1);"
        "optimizer = torch.optim.SGD(model.parameters());"
        "model(torch.tensor([torch.inf])).backward(); optimizer.step()"
    )
    for flags, variables in ((["--attach"], []), ([], ["GRADWATCH_ATTACH=1"])):
        data = ["--data", folder / f"attached-{len(flags)}"]
        job = ["env", *variables, programs / "python", "-c", script]
        run(
            programs / "gradwatch",
            "run",
            "--http=127.0.0.1:0",
            *data,
            *flags,
            "--",
            *job,
            cwd=folder,
        )
        (incident,) = strict_json(run(programs / "gradwatch", "incidents", *data, "--json"))
        assert place(incident) == (0, 0, "forward", "input")


def assert_has_its_notices(wheel):
    with zipfile.ZipFile(wheel) as archive:
        files = {name: archive.read(name) for name in archive.namelist() if name[-1] != "/"}
    notices = {
        name.partition("/licenses/")[2]: text.decode()
        for name, text in files.items()
        if "/licenses/" in name
    }
    index = dict(line.split(": ") for line in notices["INDEX"].splitlines())
    bundled = {Path(name).name for name in files if name.startswith("gradwatch.libs/")}
    assert bundled and bundled <= set(" ".join(index.values()).split())

    def notice(package):
        return "".join(text for name, text in notices.items() if package in name.partition("/")[0])

    assert all(len(notice(package)) > 100 for package in index)
    assert "Version 2.0, January 2004" in notice("grpc")  # The licence itself, not only its name.
    # These are compiled in, and have no file in the wheel.
    assert "Wenzel Jakob" in notice("nanobind")
    assert "Niels Lohmann" in notice("nlohmann")
    assert ("NVIDIA" in notice("cuda")) == bool(shutil.which("nvcc"))
    (record,) = [text.decode() for name, text in files.items() if name.endswith("-info/RECORD")]
    assert {line.split(",")[0] for line in record.splitlines()} == set(files)


def assert_loads_in_a_later_python(wheel, folder):
    found = subprocess.run([ROOT / "scripts/find-python", "3.13"], capture_output=True, text=True)
    if found.returncode != 0:
        pytest.skip("the wheels work, but there is no Python 3.13 to load the abi3 one in")
    python, target = found.stdout.strip(), folder / "later"
    run(
        sys.executable, "-m", "pip", "--python", python, "install", "--no-deps", "-t", target, wheel
    )
    # The compiled module alone, since that Python has no PyTorch.
    load = f"import sys; sys.path.append('{target}/gradwatch'); import _core"
    assert (
        run(python, "-I", "-c", f"{load}; print(_core.resolve_address('unix:/a'))") == "unix:/a\n"
    )


def test_the_wheels_from_the_source_distribution(folder, monkeypatch):
    """One test, because they take minutes to build."""
    # The checkout's nvcc, whose work ccache has. `make test-kit` builds with CUDA 12.8.
    monkeypatch.setenv("CUDACXX", shutil.which("nvcc") or "")
    ours = f"3.{min(sys.version_info.minor, 12)}"
    make, pip = WHEEL
    run(*make, f"PYTHONS={' '.join(sorted({ours, '3.12'}))}", f"DIST={folder}/dist", cwd=ROOT)
    assert len(list(folder.glob("dist/gradwatch-*.tar.gz"))) == 1
    for wheel in folder.glob("dist/*.whl"):
        assert_has_its_notices(wheel)

    programs = install(folder, *pip)
    assert_follows_the_guide(programs, folder, monkeypatch)
    assert_runs_a_job(programs, folder)
    assert_attaches(programs, folder)

    hidden = with_mounts(hiding_what_the_wheel_bundles())
    built = ROOT / "build/bin/gradwatch"
    assert subprocess.run([*hidden, built, "--version"], capture_output=True).returncode == 127
    shutil.rmtree(folder / "state")
    assert_runs_a_job(programs, folder, hidden)

    (stable,) = folder.glob("dist/*-cp312-abi3-manylinux*.whl")
    assert_loads_in_a_later_python(stable, folder)


@pytest.mark.long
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
    prepare, pip = FROM_GIT
    run(*prepare, cwd=ROOT)
    pip = [each.replace("$PWD", str(repository)) for each in pip]
    programs = install(folder, *pip, "--no-deps", "--config-settings=build-dir=build")
    assert_follows_the_guide(programs, folder, monkeypatch)
    assert_runs_a_job(programs, folder)


def test_cmake_installs_the_command(folder):
    run("cmake", "--install", ROOT / "build", "--prefix", folder, "--component", "daemon")
    assert run(folder / "bin/gradwatch", "--version").startswith("gradwatch ")
