"""With room for one checkpoint, a slow divergence leaves a safe one, and resumes leave no pile."""

import contextlib
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradwatch

DIVERGES, EVERY = 300, 20


def batch(step):
    generator = torch.Generator().manual_seed(step)
    x, noise = torch.randn(64, 8, generator=generator), torch.randn(64, generator=generator)
    return {"x": x, "labels": x.sum(1) / 3 + noise * (0.3 + max(step - DIVERGES, 0) / 100)}


def batches(first):
    return torch.utils.data.DataLoader(range(first + 1, 700), collate_fn=lambda it: batch(*it))


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layer = nn.Linear(8, 1)
        self.register_buffer("steps", torch.zeros(()))

    def forward(self, x, labels):
        self.steps += 1
        return {"loss": F.mse_loss(self.layer(x)[:, 0], labels)}


def in_the_trainer(out, path, last):
    transformers = pytest.importorskip("transformers")

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return batches(0)

    arguments = transformers.TrainingArguments(
        str(out),
        use_cpu=True,
        max_steps=last,
        learning_rate=0.02,
        lr_scheduler_type="constant",
        save_steps=EVERY,
        save_total_limit=1,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(Net(), arguments)
    gradwatch.transformers.attach(trainer, stop_on="critical")
    trainer.train(path)


def in_lightning(out, path, last):
    lightning = pytest.importorskip("lightning")

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Net()

        def training_step(self, batch):
            return self.net(**batch)["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.02)

    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        out, "one", every_n_train_steps=EVERY, enable_version_counter=False
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        max_steps=last,
        callbacks=[saver, gradwatch.lightning.GradwatchCallback(log=False, stop_on="critical")],
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Task(), batches(steps_in(path) if path else 0), ckpt_path=path)


def in_accelerate(out, path, last, numbered=False):
    accelerate = pytest.importorskip("accelerate")
    project = accelerate.utils.ProjectConfiguration(
        str(out), automatic_checkpoint_naming=numbered, total_limit=1
    )
    accelerator = accelerate.Accelerator(cpu=True, project_config=project)
    net = Net()
    net, optimizer = accelerator.prepare(net, torch.optim.Adam(net.parameters(), 0.02))
    with (
        contextlib.suppress(SystemExit),
        gradwatch.accelerate.attach(accelerator, stop_on="critical"),
    ):
        if path:
            accelerator.load_state(path)
        for step in range(int(net.steps) + 1, last + 1):
            accelerator.backward(net(**batch(step))["loss"])
            optimizer.step()
            optimizer.zero_grad()
            if step % EVERY == 0:
                accelerator.save_state(out / "latest")


def in_accelerate_with_numbers(out, path, last):
    in_accelerate(out, path, last, numbered=True)


def steps_in(path):
    if Path(path).is_file():
        return int(torch.load(path)["state_dict"]["net.steps"])
    safetensors = pytest.importorskip("safetensors.torch")
    return int(safetensors.load_file(Path(path, "model.safetensors"))["steps"])


@pytest.mark.parametrize(
    "train", [in_the_trainer, in_lightning, in_accelerate, in_accelerate_with_numbers]
)
def test_a_safe_checkpoint_outlasts_a_slow_divergence(daemon, folder, train):
    out, path = folder / "out", None
    for last in (20, 120, 240, 690):
        train(out, path, last)
        path = daemon.run("checkpoint").strip()
        assert last > DIVERGES or steps_in(path) == last
        assert len([*out.rglob("*.ckpt"), *out.rglob("model.safetensors")]) <= 3
    (incident,) = daemon.incidents("critical")
    assert incident["kind"] == "divergence" and len(daemon.steps()) < 600
    assert DIVERGES - 150 <= steps_in(path) <= DIVERGES
