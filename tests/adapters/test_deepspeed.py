import gc
import importlib.metadata
import importlib.util
import types

import pytest
import torch

import gradwatch
from harness.engines import make_engine
from harness.models import Model, batch, break_backward, loss_of, place
from harness.oracle import adam_update, assert_close, assert_updates, total_norm
from harness.pauses import dawdle, start_impatient
from harness.ranks import Ranks, run_ranks

PRELOAD = ["deepspeed"]
pytestmark = pytest.mark.skipif(not importlib.util.find_spec("deepspeed"), reason="needs deepspeed")


def holds(root, target, besides):
    """Whether `root` reaches `target` other than through `besides`, modules and classes."""
    seen, todo = {id(each) for each in besides}, [root]
    while todo:
        item = todo.pop()
        if item is target:
            return True
        if id(item) not in seen and not isinstance(item, (type, types.ModuleType)):
            seen.add(id(item))
            todo += (
                (item.__closure__ or ())
                if isinstance(item, types.FunctionType)
                else gc.get_referents(item)
            )
    return False


def gathered_partitions(optimizer, keys):
    """In stages 1 and 2, a weight lies in its group's flat tensor as its master does in theirs."""
    state = {}
    for group, master in zip(
        optimizer.bit16_groups, optimizer.single_partition_of_fp32_groups, strict=True
    ):
        own = torch.stack([master.detach(), *map(optimizer.optimizer.state[master].get, keys)])
        parts = [None, None]
        torch.distributed.all_gather_object(parts, own)
        state |= {p: torch.cat(parts, 1).narrow(1, p.storage_offset(), p.numel()) for p in group}
    return state


def whole_state(engine):
    """By name: the master weight and its two moments."""
    from deepspeed.utils import safe_get_full_fp32_param, safe_get_full_optimizer_state

    optimizer, keys = engine.optimizer, ("exp_avg", "exp_avg_sq")
    named = dict(engine.module.named_parameters())
    if hasattr(optimizer, "bit16_groups_flat"):
        state = gathered_partitions(optimizer, keys)
        return {name: state[p] for name, p in named.items()}
    if engine.zero_optimization_stage() > 0 or hasattr(optimizer, "fp32_groups_flat_partition"):
        return {
            name: [
                safe_get_full_fp32_param(p),
                *(safe_get_full_optimizer_state(p, k) for k in keys),
            ]
            for name, p in named.items()
        }
    masters = {p: p for p in named.values()}
    if hasattr(optimizer, "fp32_groups"):
        for weights, copies in zip(optimizer.fp16_groups, optimizer.fp32_groups, strict=True):
            masters.update(zip(weights, copies, strict=True))
    return {
        name: [each.clone() for each in (masters[p], *map(optimizer.state[masters[p]].get, keys))]
        for name, p in named.items()
    }


def last_update(before, after, group, steps):
    """The gradient is gone by then, but the change in the momentum gives it."""
    beta = group["betas"][0]
    return {
        name: adam_update(w, (m.double() - beta * before[name][1]) / (1 - beta), m, v, group, steps)
        for name, (w, m, v) in after.items()
    }


def training(rank, stage, precision, round_robin):
    engine = make_engine(stage, precision, round_robin_gradients=round_robin)
    every = {"param": 1, "optimizer_state": 1, "update": 1}
    watch = gradwatch.deepspeed.attach(engine, skip_overflow=True, every=every)
    theirs = [engine.optimizer, *engine.module.modules(), *engine.module.parameters()]
    assert not holds(watch, engine, theirs)
    applied, states = [], []
    for step in range(5):
        fault = break_backward(engine.module.blocks[1].up) if (rank, step) == (1, 2) else None
        for micro in range(2):
            engine.backward(loss_of(engine, batch(2 * step + micro, rank)))
            engine.step()
        applied.append(engine.was_step_applied())
        if step < 2:
            states.append(whole_state(engine))
            # Some of its optimizers have taken a step of their own, to make their state.
            steps = float(next(iter(engine.optimizer.state.values()))["step"])
        if fault:
            fault.remove()
    watch.close()
    return applied, last_update(*states, engine.optimizer.param_groups[0], steps)


@pytest.mark.parametrize(
    ("stage", "precision", "round_robin"),
    [
        *((stage, precision, False) for stage in range(4) for precision in ("fp32", "bf16")),
        (1, "bf16-fp32-sums", False),
        (1, "fp32", True),
        (2, "fp32", True),
    ],
)
def test_norms_are_right_and_a_planted_nan_is_traced_and_skipped(
    daemon, stage, precision, round_robin
):
    if precision == "bf16-fp32-sums" and importlib.metadata.version("deepspeed")[:5] == "0.18.":
        pytest.skip("in this release the ranks' gradients differ, even with no Watch")
    results = run_ranks(training, 2, stage, precision, round_robin)
    assert [applied for applied, _ in results] == [[True, True, False, True, True]] * 2
    assert_updates(daemon, 2, results[0][1])
    model = Model().double()
    loss = sum(loss_of(model, batch(micro, rank)) for micro in range(2) for rank in range(2)) / 4
    loss.backward()
    rows, merged = daemon.steps(), daemon.tensors("grad", 1)
    tolerance = 1e-5 if precision == "fp32" else 2e-2
    assert rows[0]["grad_norm"] == pytest.approx(
        total_norm(p.grad for p in model.parameters()), tolerance
    )
    assert rows[0]["loss"] == pytest.approx(loss.item(), tolerance)
    weights, state = daemon.tensors("param", 1), daemon.tensors("optimizer_state", 2)
    clipped = 0.01 / rows[0]["grad_norm"]
    for name, parameter in model.named_parameters():
        assert merged[name]["count"] == parameter.numel()
        if precision == "fp32":
            assert_close(merged[name], parameter.grad)
            assert_close(weights[name], parameter)
        if precision == "fp32" and stage in (1, 2):
            moment = 0.1 * clipped * float(parameter.grad.norm())
            assert state[f"{name}.exp_avg"]["norm"] == pytest.approx(moment, 1e-3)
    assert [(row["overflow"], row["applied"]) for row in rows[2:4]] == [
        (True, False),
        (False, True),
    ]
    (incident,) = daemon.incidents()
    assert (incident["severity"], *place(incident)) == ("info", 3, 1, "backward", "blocks.1")


def until_the_rate_is_zero(rank, stage):
    engine = make_engine(stage, "bf16")
    with gradwatch.deepspeed.attach(engine, every={"param": 10}):
        for micro in range(2 * 75):
            for group in engine.optimizer.param_groups:
                group["lr"] = 1e-5 * (micro < 2 * 35)
            engine.backward(loss_of(engine, batch(micro)))
            engine.step()


@pytest.mark.parametrize("stage", [2, 3])
def test_bf16_weights_with_masters_are_not_stuck_until_the_rate_is_zero(daemon, stage):
    run_ranks(until_the_rate_is_zero, 1, stage)
    (incident,) = daemon.incidents()
    assert incident["kind"] == "not_learning" and "rate is zero" in incident["message"]


def offloading(rank, stage, precision, offloads):
    engine = make_engine(stage, precision, **{each: {"device": "cpu"} for each in offloads})
    norms = []
    with gradwatch.deepspeed.attach(engine, skip_overflow=True):
        for step in range(4):
            fault = break_backward(engine.module.blocks[1].up) if (rank, step) == (1, 2) else None
            for micro in range(2):
                engine.backward(loss_of(engine, batch(2 * step + micro, rank)))
                engine.step()
            norms.append(float(engine.get_global_grad_norm()))
            if fault:
                fault.remove()
    return norms


@pytest.mark.parametrize(
    ("stage", "precision", "offloads"),
    [
        (1, "fp32", ["offload_optimizer"]),
        (2, "bf16", ["offload_optimizer"]),
        (3, "fp32", ["offload_optimizer", "offload_param"]),
    ],
)
def test_offloaded_gradients_are_measured(daemon, stage, precision, offloads):
    norms, _ = run_ranks(offloading, 2, stage, precision, offloads)
    rows = daemon.steps()
    assert [row["applied"] for row in rows] == [True, True, False, True]
    for step in (0, 1, 3):
        close = 1e-5 if precision == "fp32" else 1e-2
        assert rows[step]["grad_norm"] == pytest.approx(norms[step], rel=close)
    (incident,) = daemon.incidents()
    assert place(incident) == (3, 1, "backward", "blocks.1")


def refusals(rank):
    engine = make_engine(3, offload_optimizer={"device": "cpu"})
    engine.zero_offload_optimizer().device = "nvme"
    with pytest.raises(ValueError, match="DeepSpeed with offloading to NVMe"):
        gradwatch.deepspeed.attach(engine)
    with pytest.raises(ValueError, match=r"gradwatch\.deepspeed\.attach"):
        gradwatch.Watch(make_engine(2))
    for option in ({"wrong": 1}, {"skip_overflow": "no"}):
        with pytest.raises(TypeError, match=next(iter(option))):
            gradwatch.deepspeed.attach(make_engine(2), **option)


def test_what_cannot_be_measured_is_refused_by_name():
    run_ranks(refusals, 1)


def saving(rank, folder):
    engine = make_engine(2)
    engine.module.register_state_dict_pre_hook(dawdle)
    with gradwatch.deepspeed.attach(engine):
        for micro in range(2):
            engine.backward(loss_of(engine, batch(micro)))
            engine.step()
        engine.save_checkpoint(folder / "checkpoint")


def test_saving_is_no_stall(stopped_daemon, folder):
    daemon = start_impatient(stopped_daemon)
    run_ranks(saving, 1, folder)
    assert len(daemon.steps()) == 1 and daemon.incidents() == []


def until_stopped(rank, folder):
    engine = make_engine(2)
    gradwatch.deepspeed.attach(engine, stop_on="critical")
    with pytest.raises(SystemExit, match="93"):
        for step in range(1, 9):
            if (rank, step) == (1, 4):
                break_backward(engine.module.blocks[1].up)
            for micro in range(2):
                engine.backward(loss_of(engine, batch(2 * step + micro, rank)))
                engine.step()
            engine.save_checkpoint(folder)
    return step


def test_stop_on_ends_every_rank_before_it_saves(daemon, folder):
    with Ranks(until_stopped, 2, folder / "out") as ranks:
        assert ranks.results() == [4, 4]
    assert daemon.run("checkpoint") == f"{folder}/out/global_step3\n"
    assert [each["kind"] for each in daemon.incidents("critical")] == ["overflow"]


def under_autocast(rank):
    engine = make_engine(2, "fp16-autocast")
    if getattr(engine.optimizer, "torch_autocast_gradscaler", None) is None:
        return None
    with gradwatch.deepspeed.attach(engine, stop_on="critical"):
        for micro in range(2):
            engine.backward(loss_of(engine, batch(micro, rank)))
            engine.step()
    twin = Model().double()
    (sum(loss_of(twin, batch(micro, each)) for micro in (0, 1) for each in (0, 1)) / 4).backward()
    return total_norm(p.grad for p in twin.parameters())


def test_the_scale_of_fp16_autocast_is_divided_out(daemon):
    true, _ = run_ranks(under_autocast, 2)
    if true is None:
        pytest.skip("this DeepSpeed has no loss scaler for autocast")
    (row,) = daemon.steps()
    assert (row["grad_norm"], row["loss_scale"]) == (pytest.approx(true, rel=0.01), 2**16)
