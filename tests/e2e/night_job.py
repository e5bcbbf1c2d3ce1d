"""A job for test_night.py, as one of two ranks: a plain loop, the Trainer, or Lightning."""

import argparse
import json
import os
import shutil
from pathlib import Path

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import gradwatch
from harness.models import Unsized

STEPS, ROWS, RANK = 200, 4, int(os.environ["RANK"])
POISONED = 109 * 2 * ROWS + 5  # Row 2 of rank 1, in the 110th batch.

parser = argparse.ArgumentParser()
parser.add_argument("framework")
parser.add_argument("--fault", choices=("none", "sample", "stubborn", "divergence"))
parser.add_argument("--resume")
parser.add_argument("--skip")
options = parser.parse_args()
generator = torch.Generator().manual_seed(0)
X = torch.randn(STEPS * 2 * ROWS, 8, generator=generator)
Y = X.sum(1, keepdim=True) / 3 + 0.3 * torch.randn(len(X), 1, generator=generator)


def sample(index):
    x, y = X[index].clone(), Y[index]
    skipped = f"id={index}" in options.skip.split() and options.fault != "stubborn"
    if skipped:
        x, y = X[0], Y[0]
    elif index == POISONED and options.fault in ("sample", "stubborn"):
        x[3] = torch.nan
    elif index >= POISONED and options.fault == "divergence":
        y = 10 * torch.randn(1, generator=generator).sign()
    return {"x": x, "labels": y, "ids": index}


def batches(first):
    """This rank's, from that many steps on."""
    mine = [sample(index) for index in range(first * 2 * ROWS + RANK, len(X), 2)]
    return torch.utils.data.DataLoader(mine, batch_size=ROWS)


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.layers = nn.Sequential(nn.Linear(8, 16), nn.Tanh(), nn.Linear(16, 1))

    def forward(self, x, labels):
        return {"loss": F.mse_loss(self.layers(x), labels)}


def loop(net):
    model = nn.parallel.DistributedDataParallel(net)
    optimizer = torch.optim.Adam(net.parameters(), 0.01)
    step = 0
    if options.resume:
        saved = torch.load(Path(options.resume, "state.pt"))
        net.load_state_dict(saved["net"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    with gradwatch.Watch(model, optimizer, stop_on="critical") as watch:
        for batch in batches(step):
            step += 1
            watch.note(id=batch.pop("ids"))
            loss = model(**batch)["loss"]
            loss.backward()
            result = watch.step(loss, step)
            optimizer.step()
            optimizer.zero_grad()
            if result.stop:
                break
            if step % 20 == 0:
                path = Path(f"out/checkpoint-{step}")
                if RANK == 0:
                    path.mkdir(parents=True, exist_ok=True)
                    state = {"net": net.state_dict(), "optimizer": optimizer.state_dict()}
                    torch.save(state | {"step": step}, path / "state.pt")
                    shutil.rmtree(f"out/checkpoint-{step - 40}", ignore_errors=True)
                watch.checkpoint(path)
    return step


def in_trainer(net):
    import transformers

    # Older releases resume onto "cpu:0", which `torch.load` does not know.
    torch.serialization.register_package(
        0, lambda storage: None, lambda storage, place: storage if place == "cpu:0" else None
    )

    class Trainer(transformers.Trainer):
        def get_train_dataloader(self):
            return batches(0)

        def compute_loss(self, model, inputs, **options):
            attached.watch.note(id=inputs["ids"])
            return model(inputs["x"], inputs["labels"])["loss"]

    arguments = transformers.TrainingArguments(
        "out",
        use_cpu=True,
        ddp_backend="gloo",
        max_steps=STEPS,
        learning_rate=0.01,
        lr_scheduler_type="constant",
        save_steps=20,
        save_total_limit=2,
        report_to=[],
        disable_tqdm=True,
    )
    trainer = Trainer(net, arguments)
    attached = gradwatch.transformers.attach(trainer, stop_on="critical")
    trainer.train(options.resume or None)
    return trainer.state.global_step


def in_lightning(net):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = net

        def training_step(self, batch):
            callback.watch.note(id=batch["ids"])
            self.log("count", float(self.global_step))
            return self.net(batch["x"], batch["labels"])["loss"]

        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters(), 0.01)

        def train_dataloader(self):
            first = torch.load(options.resume)["global_step"] if options.resume else 0
            return Unsized(batches(first))

    callback = gradwatch.lightning.GradwatchCallback(stop_on="critical", log=False)
    saver = lightning.pytorch.callbacks.ModelCheckpoint(
        "out", "checkpoint-{step}", "count", mode="max", save_top_k=2, every_n_train_steps=20
    )
    trainer = lightning.Trainer(
        accelerator="cpu",
        strategy="ddp",
        devices=2,
        min_steps=STEPS,
        max_steps=STEPS,
        callbacks=[saver, callback],
        use_distributed_sampler=False,
        logger=False,
        enable_progress_bar=False,
    )
    trainer.fit(Task(), ckpt_path=options.resume or None)
    return trainer.global_step


dist.init_process_group("gloo", f"file://{os.environ['MEETING']}", rank=RANK, world_size=2)
net = Net()
last = {"loop": loop, "trainer": in_trainer, "lightning": in_lightning}[options.framework](net)
with Path(f"ends-{RANK}").open("a") as file:
    print(json.dumps({"step": last, "loss": net(X, Y)["loss"].item()}), file=file)
