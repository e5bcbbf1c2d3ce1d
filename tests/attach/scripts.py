"""Training scripts that know nothing of gradwatch, unless they are run as `explicit`.

Each takes six steps, and the last has a NaN on the last rank. It writes the true norms, and the
weights from before that step.
"""

import contextlib
import copy
import json
import os
import sys
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import clip_grad_norm_

from harness.models import VOCABULARY, Model, batch, break_backward, loss_of

STEPS = 6
RANK, SIZE = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
kind, folder, *modes = sys.argv[1:]


class Job:
    def __init__(self, mode):
        self.explicit = mode == "explicit"
        self.norms, self.weights = [], None

    def watch(self, *arguments, **options):
        if not self.explicit:
            return lambda loss: None
        import gradwatch

        self.open = gradwatch.Watch(*arguments, **options)
        return self.open.step

    def begin(self, step, model, faulty):
        if step == STEPS - 1:
            self.weights = [whole(each).flatten().tolist() for each in model.parameters()]
            if RANK == SIZE - 1:
                break_backward(faulty)

    def measure(self, model, scale=1):
        grads = [whole(each.grad).double() for each in model.parameters() if each.grad is not None]
        self.norms.append(float(torch.cat([each.flatten() for each in grads]).norm()) / scale)


def whole(tensor):
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor.detach()


def loop(job):
    net = Model()
    if kind == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = dist.init_device_mesh("cpu", (SIZE,))
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh)
    optimizers = [torch.optim.AdamW(net.parameters())]
    if kind == "two optimizers":
        optimizers = [
            torch.optim.SGD([each for each in net.parameters() if each.ndim == 2], 0.1),
            torch.optim.Adam([each for each in net.parameters() if each.ndim < 2]),
        ]
    average = copy.deepcopy(net) if kind == "ema" else None
    model = torch.compile(net, backend="aot_eager") if kind == "compiled" else net
    model = nn.parallel.DistributedDataParallel(net) if kind == "ddp" else model
    scaler = torch.amp.GradScaler("cpu", 1024.0, enabled=kind == "scaler")
    end = job.watch(model, optimizers, scaler=scaler)
    parts = 3 if kind == "ddp" else 1
    for step in range(STEPS):
        job.begin(step, net, net.blocks[2].up)
        if kind == "compiled" and step == STEPS - 1:
            torch.compiler.reset()  # Or the fault's hook would not be seen.
        if average:
            average(batch(step))
        total = 0
        for part in range(parts):
            with model.no_sync() if part < parts - 1 else contextlib.nullcontext():
                loss = loss_of(model, batch(parts * step + part, RANK)) / parts
                scaler.scale(loss).backward()
            total += loss.detach()
        job.measure(net, scaler.get_scale())
        end(total)
        if kind == "clipped by hand" and step > 1:
            for each in net.parameters():
                each.grad.data.clamp_(-0.01, 0.01)
        scaler.unscale_(optimizers[0])
        clip_grad_norm_(model.parameters(), 0.01)
        for optimizer in optimizers:
            scaler.step(optimizer)
            optimizer.zero_grad()
        scaler.update()


def gan(job):
    maker, critic = Model(), nn.Sequential(nn.Linear(VOCABULARY, 4), nn.Tanh(), nn.Linear(4, 1))
    making, judging = torch.optim.Adam(maker.parameters()), torch.optim.Adam(critic.parameters())
    end = job.watch(maker, making)
    for step in range(STEPS):
        job.begin(step, maker, maker.blocks[2].up)
        fake = maker(batch(step))
        judging.zero_grad()
        critic(fake.detach()).mean().backward()
        (-critic(torch.ones(VOCABULARY)).mean()).backward()
        judging.step()
        making.zero_grad()
        loss = -critic(fake).mean()
        loss.backward()
        job.measure(maker)
        end(loss)
        making.step()


def in_accelerate(job):
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2)
    net = Model()
    model, optimizer = accelerator.prepare(net, torch.optim.AdamW(net.parameters()))
    if job.explicit:
        import gradwatch

        job.open = gradwatch.accelerate.attach(accelerator)
    for part in range(2 * STEPS):
        if part % 2 == 0:
            job.begin(part // 2, net, net.blocks[2].up)
        with accelerator.accumulate(model):
            accelerator.backward(loss_of(model, batch(part, RANK)))
            if accelerator.sync_gradients:
                job.measure(net)
                accelerator.clip_grad_norm_(model.parameters(), 0.01)
            optimizer.step()
            optimizer.zero_grad()


def in_trl(job):
    import transformers

    from harness.language import make_trl_trainer

    trainer = make_trl_trainer("SFT", folder, max_steps=STEPS)
    layer = trainer.model.get_base_model().model.layers[1].mlp

    class Listener(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            job.begin(state.global_step, trainer.model, layer)

    def training_step(*arguments, original=trainer.training_step):
        loss = original(*arguments)
        job.measure(trainer.model)
        return loss

    trainer.add_callback(Listener())
    trainer.training_step = training_step
    if job.explicit:
        import gradwatch

        gradwatch.transformers.attach(trainer)
    trainer.train()


def in_lightning(job):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Model()

        def training_step(self, tokens):
            job.begin(self.global_step, self, self.net.blocks[2].up)
            return loss_of(self.net, tokens)

        def on_after_backward(self):
            job.measure(self)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    callbacks = []
    if job.explicit:
        import gradwatch

        callbacks = [gradwatch.lightning.GradwatchCallback()]
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=1, gradient_clip_val=0.01, callbacks=callbacks, **quiet
    )
    trainer.fit(Task(), map(batch, range(STEPS)))


def in_deepspeed(job):
    from harness.engines import make_engine

    engine = make_engine(2)
    if job.explicit:
        import gradwatch

        job.open = gradwatch.deepspeed.attach(engine)
    for step in range(STEPS):
        job.begin(step, engine.module, engine.module.blocks[2].up)
        for part in range(2):
            engine.backward(loss_of(engine, batch(2 * step + part, RANK)))
            engine.step()
        job.norms.append(float(engine.get_global_grad_norm()))


if SIZE > 1:
    meeting = f"file://{folder}/meeting-{modes[0]}"
    dist.init_process_group("gloo", meeting, rank=RANK, world_size=SIZE)
for mode in modes:
    os.environ["GRADWATCH_JOB"] = mode
    job = Job(mode)
    globals().get(kind, globals().get(f"in_{kind}", loop))(job)
    if hasattr(job, "open"):
        job.open.close()
    if RANK == 0:
        Path(folder, mode).write_text(json.dumps({"norms": job.norms, "weights": job.weights}))
