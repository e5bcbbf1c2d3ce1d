"""Jobs as people write them: unedited, in the Trainer, with a tracker, and with checkpointing."""

import math
import os

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import gradwatch
from harness import ROOT, attaching
from harness.accelerator import DEVICE, ON_GPU, needs_device, runtime, the_rest_needs_a_gpu
from harness.models import Model, batch, break_backward, break_forward, loss_of, place
from harness.oracle import total_norm

pytestmark = needs_device

UNEDITED = f"""
import torch
from harness.models import Model, batch, break_backward, loss_of
from harness.oracle import total_norm
model = Model().to("{DEVICE}")
optimizer = torch.optim.AdamW(model.parameters(), fused=True)
for step in range(6):
    tokens = batch(step).to("{DEVICE}")
    if step == 5:
        break_backward(model.blocks[2].up)
    if 1 < step < 5 and {ON_GPU}:
        torch.cuda.set_sync_debug_mode("error")
    loss_of(model, tokens).backward()
    gradients = [each.grad.clone() for each in model.parameters()]
    torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    optimizer.step()
    optimizer.zero_grad()
    if {ON_GPU}:
        torch.cuda.set_sync_debug_mode("default")
    print(total_norm(gradients))
"""


def test_an_unedited_script(folder, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", f"{ROOT}/tests", prepend=os.pathsep)
    done = attaching.run(folder, script=UNEDITED)
    true = list(map(float, done.stdout.split()))
    assert len(true) == 6, done.stderr
    assert [row["grad_norm"] for row in attaching.steps(folder)[:5]] == pytest.approx(true[:5])
    assert place(attaching.incidents(folder)[0]) == (5, 0, "backward", "blocks.2")
    the_rest_needs_a_gpu("streams to wait for")


def test_the_trainer(daemon, folder):
    pytest.importorskip("accelerate")
    transformers = pytest.importorskip("transformers")
    if runtime.device_count() > 1:
        pytest.skip("on several GPUs the Trainer would use nn.DataParallel")
    sizes = {"vocab_size": 30, "n_positions": 8, "n_embd": 16, "n_layer": 3, "n_head": 2}
    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes))
    quiet = {"save_strategy": "no", "report_to": [], "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(
        str(folder), use_cpu=not ON_GPU, bf16=ON_GPU, max_steps=4, **quiet
    )

    class Fault(transformers.TrainerCallback):
        def on_step_begin(self, args, state, control, **kwargs):
            if state.global_step == 3:
                break_forward(model.transformer.h[1].mlp)

    data = [{"input_ids": row, "labels": row} for row in torch.randint(30, (64, 8))]
    trainer = transformers.Trainer(model, arguments, train_dataset=data, callbacks=[Fault()])
    gradwatch.transformers.attach(trainer)
    trainer.train()
    theirs = [entry["grad_norm"] for entry in trainer.state.log_history[:3]]
    assert [row["grad_norm"] for row in daemon.steps()[:3]] == pytest.approx(theirs, rel=1e-4)
    assert place(daemon.overflows()[0]) == (4, 0, "forward", "transformer.h.1")


def test_the_log_is_right_beside_a_side_stream(daemon, caplog):
    model, rows, true = Model().to(DEVICE), {}, {}
    tokens = [batch(step).to(DEVICE) for step in range(20)]
    runtime.synchronize()
    with (
        runtime.stream(runtime.Stream()),
        gradwatch.Watch(model, log=lambda values, step: rows.update({step: values})) as watch,
    ):
        for step in range(20):
            model.zero_grad()
            loss_of(model, tokens[step]).backward()
            watch.step()
            true[step] = [each.grad for each in model.parameters()]
    runtime.synchronize()
    logged = {step: values["gradwatch/grad_norm"] for step, values in rows.items()}
    assert logged == pytest.approx({step: total_norm(each) for step, each in true.items()})
    assert caplog.messages == []
    the_rest_needs_a_gpu("streams")


@pytest.mark.parametrize("reentrant", [False, True])
def test_activation_checkpointing(daemon, caplog, reentrant):
    class Recomputing(Model):
        def forward(self, tokens):
            x = self.embed(tokens)
            for block in self.blocks:
                x = checkpoint(block, x, use_reentrant=reentrant)
            return self.head(self.norm(x))

    model = Recomputing().to(DEVICE)
    with gradwatch.Watch(model) as watch:
        for step in range(3):
            if step == 2:
                break_backward(model.blocks[1].up)
            loss_of(model, batch(step).to(DEVICE)).backward()
            watch.step()
    assert caplog.messages == []
    assert daemon.tensors("activation", 1)["blocks.1"]["count"] == 4 * 6 * 16
    assert [place(each) for each in daemon.overflows()] == [(2, 0, "backward", "blocks.1")]


@pytest.mark.parametrize("length", [63, 64])
def test_a_rerun_does_not_blame_the_padding_in_attention(daemon, length):
    class Attends(nn.Linear):
        def forward(self, x):
            y = super().forward(x)
            return (F.scaled_dot_product_attention(y, y, y, is_causal=True) * 0).sqrt().sum()

    model, x = Attends(16, 16, device=DEVICE), torch.randn(2, 2, length, 16, device=DEVICE)
    with gradwatch.Watch(model) as watch:
        model(x).backward()
        assert math.isinf(watch.step().grad_norm)
        assert watch.rerun(lambda: model(x).backward()).operator == "SqrtBackward0"
    the_rest_needs_a_gpu("memory-efficient attention")
