"""What reaches the store is what a float64 oracle finds."""

import contextlib

import pytest
import torch
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness.models import Model, batch, loss_of, train
from harness.oracle import assert_close, assert_matches, total_norm
from harness.ranks import run_ranks


def one_ddp_step(rank):
    inner = Model()
    model = DDP(inner)
    outputs = []

    def keep(module, args, output):
        output.retain_grad()
        outputs.append(output)

    losses = []
    with gradwatch.Watch(model) as watch:
        with torch.no_grad():
            model(batch(99))
        inner.blocks[1].register_forward_hook(keep)
        for micro in range(2):
            with model.no_sync() if micro == 0 else contextlib.nullcontext():
                losses.append(loss_of(model, batch(micro, rank)))
                losses[-1].backward()
        result = watch.step(sum(losses))
    return {
        "norm": float(result.grad_norm),
        "loss": float(sum(losses).detach()),
        "grads": {name: p.grad for name, p in inner.named_parameters()},
        "outputs": torch.cat(outputs).detach(),
        "output_grads": torch.cat([output.grad for output in outputs]),
    }


def test_every_kind_under_ddp_with_accumulation(daemon):
    ranks = run_ranks(one_ddp_step, 2)
    grads = ranks[0]["grads"]
    assert ranks[0]["norm"] == ranks[1]["norm"] == pytest.approx(total_norm(grads.values()), 1e-6)
    (row,) = daemon.steps()
    assert row["grad_norm"] == ranks[0]["norm"]
    assert row["loss"] == pytest.approx((ranks[0]["loss"] + ranks[1]["loss"]) / 2)

    merged = daemon.tensors("grad")
    assert merged.keys() == grads.keys()
    for name, grad in grads.items():
        assert_matches(merged[name], grad)

    activations = daemon.tensors("activation")
    assert list(activations) == ["embed", *(f"blocks.{i}" for i in range(4)), "norm", "head"]
    assert_matches(activations["blocks.1"], torch.cat([rank["outputs"] for rank in ranks]))
    for rank, seen in enumerate(ranks):
        assert_matches(
            daemon.tensors("activation_grad", rank=rank)["blocks.1"], seen["output_grads"]
        )
        alone = Model()
        for micro in range(2):
            loss_of(alone, batch(micro, rank)).backward()
        own = daemon.tensors("local_grad", rank=rank)
        for name, parameter in alone.named_parameters():
            assert_matches(own[name], parameter.grad)


def scaled_training(rank, fused, unscale_first):
    inner = Model()
    model = DDP(inner)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=fused)
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**24, growth_interval=6)
    true_norms = []
    with gradwatch.Watch(model, optimizer, scaler=scaler) as watch:
        for step in range(50):
            with torch.autocast("cpu", torch.float16):
                loss = loss_of(model, batch(step, rank))
            scaler.scale(loss).backward()
            true_norms.append(total_norm(p.grad for p in model.parameters()) / scaler.get_scale())
            if unscale_first:
                scaler.unscale_(optimizer)
            watch.step(loss, step)
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
    return true_norms


@pytest.mark.parametrize(("fused", "unscale_first"), [(False, False), (False, True), (True, False)])
def test_a_loss_scaler_at_work_raises_nothing_above_info(daemon, fused, unscale_first):
    true_norms, _ = run_ranks(scaled_training, 2, fused, unscale_first)
    rows = daemon.steps()
    skipped = [row["step"] for row in rows if row["overflow"]]
    assert skipped[:3] == [0, 1, 2] and skipped[-1] > 15, "it backs off at first, and later too"
    assert {each["severity"] for each in daemon.incidents()} == {"info"}
    for row, norm in zip(rows, true_norms, strict=True):
        assert row["applied"] is not row["overflow"]
        assert row["grad_norm"] == ("Infinity" if row["overflow"] else pytest.approx(norm, 1e-6))
    assert rows[1]["loss_scale"] == 2.0**23


def test_statistics_under_a_loss_scale_equal_those_at_scale_one(daemon):
    for step, scale in enumerate([1.0, 1024.0]):
        model = Model()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
        scaler = torch.amp.GradScaler("cpu", init_scale=scale)
        with gradwatch.Watch(model, optimizer, scaler=scaler) as watch:
            scaler.scale(loss_of(model, batch(0))).backward()
            watch.step(step=step)
    for kind in ("grad", "activation_grad"):
        plain, scaled = daemon.tensors(kind, 0), daemon.tensors(kind, 1)
        assert len(plain) >= 7
        for name, row in plain.items():
            for field in ("norm", "mean", "max", "near_zero"):
                assert scaled[name][field] == row[field]
    assert_close(daemon.tensors("param", 1)["head.weight"], model.head.weight)


def test_a_restart_is_a_second_attempt_and_both_histories_are_kept(daemon):
    for steps in (range(301), range(200, 351)):
        model = Model(depth=1)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
        with gradwatch.Watch(model, optimizer) as watch:
            train(model, optimizer, watch, steps)
    histories = {}
    for row in daemon.steps():
        histories.setdefault((row["job"], row["attempt"]), []).append(row["step"])
    assert list(histories.values()) == [list(range(301)), list(range(200, 351))]
    assert {job for job, _ in histories} == {"job"}
    assert daemon.metric("steps_total") == 452
    # It has gone on from step 200 with a new model.
    assert daemon.incidents("warning", "critical")[0]["kind"] == "resume_mismatch"
