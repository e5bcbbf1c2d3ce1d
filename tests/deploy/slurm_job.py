"""A Trainer script that knows nothing of gradwatch. Files in its folder tell it what to do.

It saves at USR1, or when the file `save` is there. At TERM it saves and stops; with the file
`slow`, that save never ends. With `nan`, rank 1 gets a bad batch. `notes` is its own record.
"""

import os
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
from transformers import Trainer, TrainerCallback, TrainingArguments

heard = set()


def note(*words):
    if dist.get_rank() == 0:
        with open("notes", "a") as file:
            print(*words, file=file)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = torch.nn.ModuleList(torch.nn.Linear(8, 8) for _ in range(2))

    def forward(self, x, labels):
        if dist.get_rank() == 1 and Path("nan").exists():
            x = x * torch.nan
        for block in self.blocks:
            x = block(x).tanh()
        return {"loss": (x - labels).square().mean()}


class Orders(TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        note("began", os.path.basename(os.environ["RESUME_FROM"]) or "afresh", state.global_step)

    def on_step_end(self, args, state, control, **_):
        time.sleep(0.1)
        asked = signal.SIGUSR1 in heard or (dist.get_rank() == 0 and Path("save").exists())
        orders = torch.tensor([asked, signal.SIGTERM in heard], dtype=torch.int)
        dist.all_reduce(orders)
        control.should_save, control.should_training_stop = bool(orders.any()), bool(orders[1])

    def on_save(self, args, state, control, **_):
        heard.discard(signal.SIGUSR1)
        Path("save").unlink(missing_ok=True)
        dist.barrier()
        note("saved", f"checkpoint-{state.global_step}", state.global_step)


def save_unless_slow(*arguments, save=torch.save, **options):
    if signal.SIGTERM in heard and Path("slow").exists():
        time.sleep(600)
    save(*arguments, **options)


torch.save = save_unless_slow
for number in (signal.SIGTERM, signal.SIGUSR1):
    signal.signal(number, lambda number, _: heard.add(number))
torch.manual_seed(0)
rows = [{"x": x, "labels": x.sin() + torch.randn(8) / 2} for x in torch.randn(4096, 8)]
options = {"use_cpu": True, "ddp_backend": "gloo", "report_to": [], "disable_tqdm": True}
options |= {"save_strategy": "no", "logging_strategy": "no", "per_device_train_batch_size": 64}
arguments = TrainingArguments("out", max_steps=6000, learning_rate=1e-3, **options)
trainer = Trainer(Model(), arguments, train_dataset=rows, callbacks=[Orders()])
trainer.train(resume_from_checkpoint=os.environ["RESUME_FROM"] or None)
