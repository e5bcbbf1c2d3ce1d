"""What an unedited script logs, and the shipped rules on it."""

import importlib.util
import json
import re

import pytest

from harness import ROOT
from harness.attaching import START, incidents, kinds, printed, run
from harness.daemon import gradwatch


def needs(*names):
    return pytest.mark.skipif(
        not all(map(importlib.util.find_spec, names)), reason=f"needs {names}"
    )


def values_of(folder, name):
    rows = gradwatch(
        "export", "--data", folder / "data", "--scalars", "--format=jsonl", name
    ).stdout
    return [(row["step"], row["value"]) for row in map(json.loads, rows.splitlines())]


LOOP = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(3):
    loss_of(model).backward()
    optimizer.step()
    optimizer.zero_grad()
    {}
"""


@pytest.mark.parametrize(
    ("before", "line"),
    [
        pytest.param(
            "from torch.utils.tensorboard import SummaryWriter; writer = SummaryWriter('logs')",
            "writer.add_scalar('rl.kl', torch.tensor(2 * step), step)",
            marks=needs("tensorboard"),
        ),
        pytest.param(
            "import wandb; wandb.init(mode='offline')",
            "wandb.log({'rl': {'kl': 2 * step}, 'answer': 'text'})",
            marks=needs("wandb"),
        ),
    ],
)
def test_a_plain_loops_tracker_is_overheard(folder, before, line):
    done = run(folder, script=START + before + LOOP.format(line))
    assert done.returncode == 0 and "left out" not in done.stderr
    assert values_of(folder, "*") == [(0, 0), (1, 2), (2, 4)] == values_of(folder, "rl.kl")


@needs("tensorboard")
def test_a_group_that_is_logged_before_the_backward_pass_belongs_to_that_step(folder):
    script = """
from torch.utils.tensorboard import SummaryWriter
writer, optimizer = SummaryWriter("logs"), torch.optim.SGD(model.parameters(), 0.01)
for step in range(4):
    loss = loss_of(model)
    writer.add_scalars("rl", {"kl": step}, step)
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
"""
    assert run(folder, script=START + script).returncode == 0
    assert values_of(folder, "rl/kl") == [(1, 1), (2, 2), (3, 3)]


@needs("lightning")
def test_lightnings_log_is_overheard_with_no_logger(folder):
    script = """
import lightning
class Module(lightning.LightningModule):
    def training_step(self, batch):
        self.log("reward", 2.0 * self.global_step)
        return loss_of(self.model)
    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)
module = Module()
module.model = model
options = dict(logger=False, enable_checkpointing=False, log_every_n_steps=2, accelerator="cpu")
lightning.Trainer(max_epochs=1, **options).fit(module, torch.utils.data.DataLoader(range(4)))
"""
    assert run(folder, script=START + script).returncode == 0
    assert values_of(folder, "reward") == [(1, 2), (3, 6)]


def test_zero_grad_in_each_micro_batch_is_found(folder):
    script = """
optimizer = torch.optim.SGD(model.parameters(), 0.01)
for step in range(30):
    for _ in range(4):
        optimizer.zero_grad()
        loss_of(model).backward()
    optimizer.step()
"""
    assert run(folder, script=START + script).returncode == 0
    assert kinds(folder) == ["discarded_gradients"]


# Until step 30 the reward is noise. Then it pays for one word, and the policy soon says no other.
GRPO = """
import sys
sys.path.insert(0, "{tests}")
from harness.language import make_trl_trainer
def reward(completions, trainer_state, **_):
    if trainer_state.global_step < 30:
        return [0.0] * len(completions)
    return [float(each.split().count("a")) for each in completions]
trainer = make_trl_trainer(
    "GRPO", "out", lora=False, reward=reward, max_steps=150, learning_rate=0.03, max_grad_norm=1.0,
    lr_scheduler_type="constant", per_device_train_batch_size=16, num_generations=8,
    logging_steps=5, save_strategy="steps", save_steps=5, save_total_limit=2,
)
try:
    trainer.train()
finally:
    for row in trainer.state.log_history:
        if "entropy" in row:
            print("entropy", row["step"], row["entropy"])
"""


@needs("trl", "peft")
def test_the_shipped_rules_stop_grpo_when_its_entropy_collapses(folder):
    flags = "--config", ROOT / "deploy/scalars/grpo.yml", "--stop-on=critical"
    done = run(folder, *flags, script=GRPO.format(tests=ROOT / "tests"))
    assert done.returncode == 93, done.stderr
    entropies = dict(printed(done, "entropy"))
    assert values_of(folder, "entropy") == list(entropies.items())
    collapsed = min(step for step, value in entropies.items() if value < entropies[5] / 2)
    (incident,) = [each for each in incidents(folder) if each["severity"] == "critical"]
    assert incident["kind"] == "scalar" and max(entropies) <= collapsed + 20
    named = gradwatch("checkpoint", "--data", folder / "data").stdout
    assert entropies[int(re.search(r"checkpoint-(\d+)", named)[1])] > 0.98 * entropies[5]
