"""An unedited script's saves become checkpoints, and its loads become resumes."""

import pytest

from harness.attaching import START, incidents, kinds, on_two_ranks, run, steps
from harness.daemon import gradwatch
from harness.ranks import needs_fsdp2

LOOP = """
import copy, os, pathlib
optimizer = torch.optim.Adam(model.parameters(), 0.01)
state = lambda: dict(model=model.state_dict(), optimizer=optimizer.state_dict())
old = copy.deepcopy(model)
path = os.environ.get("RESUME_FROM")
if path:
    {load}
for step in range(10 if path else 0, 15):
    optimizer.zero_grad()
    loss_of(model, bad=step == 12 and not path).backward()
    optimizer.step()
    if step % 5 == 4:
        {save}
        torch.save(old.state_dict(), f"best-{{step}}")
        torch.save(optimizer.state_dict(), f"optimizer-{{step}}")
"""
SAVE = 'torch.save(state(), f"saved-{step}")'
LOAD = (
    'found = torch.load(path); model.load_state_dict(found["model"]);'
    'optimizer.load_state_dict(found["optimizer"])'
)
SHARDED = "import torch.distributed.checkpoint as dcp; "


def safe_checkpoint(folder):
    return gradwatch("checkpoint", "--data", folder / "data").stdout.strip()


@pytest.mark.parametrize(
    ("save", "named"),
    [
        ('torch.save(model, "next"); os.replace("next", f"saved-{step}")', "saved-9"),
        (
            'os.mkdir("next"); torch.save(state(), "next/all"); os.rename("next", f"saved-{step}")',
            "saved-9/all",
        ),
        (
            "from safetensors.torch import save_file; save_file("
            '{key: it.half() for key, it in model.state_dict().items()}, f"saved-{step}")',
            "saved-9",
        ),
        (SHARDED + 'dcp.save(state(), checkpoint_id=f"saved-{step}")', "saved-9"),
        ('with open(f"saved-{step}", "wb") as file: torch.save(state(), file)', "saved-9"),
    ],
)
def test_the_last_save_of_the_weights_before_a_nan_is_named(folder, save, named):
    if "safetensors" in save:
        pytest.importorskip("safetensors")
    done = run(folder, script=START + LOOP.format(save=save, load="pass"))
    assert safe_checkpoint(folder) == str(folder / named), done.stderr


@pytest.mark.parametrize(
    ("load", "lost"),
    [
        (LOAD, None),
        (LOAD.split(";optimizer")[0], "optimizer's state"),
        (
            LOAD.replace(
                'found["model"]', '{"_" + k: v for k, v in found["model"].items()}, False'
            ),
            "weights",
        ),
    ],
)
def test_a_resume_goes_on_counting_and_is_checked(folder, load, lost):
    script = START + LOOP.format(save=SAVE, load=load)
    assert run(folder, "--resume", "--stop-on=critical", script=script).returncode == 93
    assert not (folder / "saved-14").exists()
    done = run(folder, "--resume", script=script)
    later = range(5) if lost == "weights" else range(10, 15)  # Without them, it has begun again.
    assert [row["step"] for row in steps(folder)] == [*range(13), *later], done.stderr
    found = [each["message"] for each in incidents(folder) if each["kind"] == "resume_mismatch"]
    assert len(found) == bool(lost) and all(lost in each for each in found)


EXPORT = 'torch.save(model.state_dict(), f"export-{step}")'
WEIGHTS = EXPORT.replace("export", "saved")
SWAP = "[setattr(it, 'data', -it.data) for it in model.parameters()]"
REFILL = "model.load_state_dict({key: -it for key, it in model.state_dict().items()})"


@pytest.mark.parametrize(
    "saves",
    [
        [EXPORT, f"step > 4 and {SAVE}"],
        [f"step > 4 and {SAVE}", EXPORT],
        [WEIGHTS, SWAP, EXPORT, SWAP],
        [SWAP, EXPORT, SWAP, WEIGHTS],
        [WEIGHTS, REFILL, EXPORT, REFILL],
        ['torch.save(model, "sent"); os.remove("sent"); open(f"log-{step}", "w").close()', WEIGHTS],
    ],
)
def test_an_export_or_a_swapped_in_average_is_never_named(folder, saves):
    run(folder, script=START + LOOP.format(save="; ".join(saves), load="pass"))
    assert safe_checkpoint(folder) == str(folder / "saved-9")
    assert incidents(folder)[0]["checkpoint"] == str(folder / "saved-9")


def test_a_sharded_load_that_steps_the_optimizer_to_make_its_state(folder):
    tools = f"{SHARDED}from torch.distributed.checkpoint.state_dict import get_state_dict\n"
    tools += 'both = lambda: dict(zip("ab", get_state_dict(model, optimizer)))\n'
    save, load = (
        'dcp.save(both(), checkpoint_id=f"saved-{step}")',
        "dcp.load(both(), checkpoint_id=path)",
    )
    for _ in range(2):
        done = run(
            folder,
            "--resume",
            "--stop-on=critical",
            script=START + tools + LOOP.format(save=save, load=load),
        )
    assert "with Adam" in done.stderr and "not watched" not in done.stderr
    assert [row["step"] for row in steps(folder)] == [*range(13), *range(10, 15)]


def test_a_teacher_that_is_loaded_is_no_resume(folder):
    run(folder, script=START + LOOP.format(save=SAVE, load="pass").replace("== 12", "< 0"))
    load = 'old.load_state_dict(torch.load("saved-9")["model"])'
    run(
        folder,
        script=START + LOOP.format(save="pass", load=load).replace("if path:", "if path := 1:"),
    )
    assert [row["step"] for row in steps(folder)][15:] == list(range(5)) and kinds(folder) == []


def test_save_pretrained_is_one_checkpoint(folder):
    pytest.importorskip("transformers")
    script = """
import torch, transformers
config = transformers.GPT2Config(vocab_size=32, n_positions=8, n_embd=16, n_layer=2, n_head=2)
model = transformers.GPT2LMHeadModel(config)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(2):
    tokens = torch.randint(32, (2, 8))
    optimizer.zero_grad(); model(tokens, labels=tokens).loss.backward(); optimizer.step()
model.save_pretrained("out", max_shard_size="8KB")
"""
    run(folder, script=script)
    assert len(list(folder.glob("out/*.safetensors"))) > 1
    assert safe_checkpoint(folder) == str(folder / "out")


@needs_fsdp2
def test_a_gathered_model_that_one_rank_saves(folder):
    body = """
    from torch.distributed.fsdp import fully_shard
    fully_shard(model, mesh=dist.init_device_mesh("cpu", (2,)))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for step in range(4):
        optimizer.zero_grad(); loss_of(model, step == 3).backward(); optimizer.step()
        whole = {key: each.full_tensor() for key, each in model.state_dict().items()}
        rank or torch.save(whole, f"saved-{step}")
    """
    done = run(folder, script=START + on_two_ranks(folder, body))
    assert safe_checkpoint(folder) == str(folder / "saved-2"), done.stderr


@pytest.mark.parametrize(
    "destroy",
    [
        'open("out/last", "wb")',
        'os.remove("out/last")',
        'shutil.rmtree("out")',
        'os.replace("log", "out/last")',
    ],
)
def test_a_stopped_script_cannot_destroy_its_checkpoint(folder, destroy):
    script = f"""
import os, shutil
os.mkdir("out")
optimizer = torch.optim.SGD(model.parameters(), 0.01)
try:
    for step in range(15):
        optimizer.zero_grad()
        loss_of(model, bad=step == 12).backward()
        optimizer.step()
        if step == 9:
            torch.save(model.state_dict(), "out/last")
            shutil.copy("out/last", "copy")
finally:
    for _ in range(2):
        print("ended", file=open("log", "w"), flush=True)
    {destroy}
"""
    assert run(folder, "--stop-on=critical", script=START + script).returncode == 93
    assert (folder / "out/last").read_bytes() == (folder / "copy").read_bytes()
    assert (folder / "log").read_text() == "ended\n"


@pytest.mark.parametrize(
    ("each_step", "at_the_end", "named"),
    [
        ("pass", "for each in model.parameters(): each.data.mul_(0.9)", "early"),
        ("pass", "model.half()", "last"),
        ("for each in model.parameters(): each.data.mul_(0.9)", "pass", "last"),
    ],
)
def test_weights_that_are_swapped_in_at_the_end_are_no_checkpoint(
    folder, each_step, at_the_end, named
):
    script = f"""
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(15):
    optimizer.zero_grad()
    loss_of(model).backward()
    optimizer.step()
    {each_step}
    if step == 9:
        torch.save(model.state_dict(), "early")
{at_the_end}
torch.save(model.state_dict(), "last")
"""
    run(folder, script=START + script)
    assert safe_checkpoint(folder) == str(folder / named)
