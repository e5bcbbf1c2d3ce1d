"""The statistics of a tensor, in float64, by plain PyTorch operations."""

import dataclasses

import pytest
import torch

EXACT = ("count", "nan", "pos_inf", "neg_inf", "zeros", "near_zero", "underflow")
EXTREMES = ("min", "max", "abs_min", "abs_max")
INDICES = ("abs_argmin", "abs_argmax", "first_nonfinite")


def statistics(tensor, scale=1.0):
    stored = tensor.detach().to_dense().cpu().double().flatten()
    x = stored / scale
    finite = x.isfinite()
    values, where = x[finite], finite.nonzero().flatten()
    expected = {
        "count": x.numel(),
        "nan": int(x.isnan().sum()),
        "pos_inf": int(x.isposinf().sum()),
        "neg_inf": int(x.isneginf().sum()),
        "zeros": int((x == 0).sum()),
        "near_zero": int((x.abs() < 1e-6).sum()),
        "underflow": int(((stored != 0) & (stored.abs() <= 2.0**-25)).sum()),
        "first_nonfinite": None if finite.all() else int((~finite).nonzero()[0]),
        "abs_argmin": int(where[values.abs().argmin()]) if len(values) else None,
        "abs_argmax": int(where[values.abs().argmax()]) if len(values) else None,
    }
    if len(values) == 0:
        values = torch.zeros(1, dtype=torch.float64)
    measures = {
        "norm": values.norm(),
        "rms": values.square().mean().sqrt(),
        "mean": values.mean(),
        "abs_mean": values.abs().mean(),
        "std": values.std(correction=0),
        "min": values.min(),
        "max": values.max(),
        "abs_min": values.abs().min(),
        "abs_max": values.abs().max(),
    }
    return expected | {name: float(value) for name, value in measures.items()}


def assert_matches(got, tensor, scale=1.0, indices=True):
    """`got` is a Summary, or a row of an export, of the very same elements."""
    got = got if isinstance(got, dict) else dataclasses.asdict(got)
    expected = statistics(tensor, scale)
    for name in EXACT + (INDICES if indices else ()):
        assert got[name] == expected[name], name
    for name in EXTREMES:
        assert got[name] == pytest.approx(expected[name], rel=1e-7, abs=0), name
    for name, tolerance in (("norm", 1e-5), ("rms", 1e-5), ("abs_mean", 1e-5), ("std", 1e-3)):
        assert got[name] == pytest.approx(expected[name], rel=tolerance, abs=0), name
    assert abs(got["mean"] - expected["mean"]) <= 1e-5 * expected["abs_mean"]


def assert_close(got, tensor):
    """`got` is of the same tensor, computed in another order or precision."""
    expected = statistics(tensor)
    assert (got["count"], got["nan"]) == (expected["count"], expected["nan"])
    for name in ("norm", "rms", "abs_mean", "std", "abs_max"):
        assert got[name] == pytest.approx(expected[name], rel=1e-5, abs=1e-12), name
    for name, unit in (("mean", "abs_mean"), ("min", "abs_max"), ("max", "abs_max")):
        assert abs(got[name] - expected[name]) <= 1e-5 * expected[unit] + 1e-12, name


def total_norm(tensors):
    squares = (t.detach().to_dense().double().square().sum() for t in tensors if t is not None)
    return float(sum(squares)) ** 0.5


# For `Watch(every=...)`. No attention or routing is read in the first step, all the same.
EVERY_SIGNAL = dict.fromkeys(("update", "attention_logit", "expert_load", "leftover_grad"), 1)


def adam_update(weight, grad, momentum, variance, group, steps):
    """A row of `export --updates`, from the tensors as they are after the update."""
    w, g, m, v = (each.detach().cpu().double() for each in (weight, grad, momentum, variance))
    beta1, beta2 = group["betas"]
    root = (v / (1 - beta2**steps)).sqrt() + group["eps"]
    update = m / (1 - beta1**steps) / root
    return {
        "count": w.numel(),
        "update": statistics(update)["rms"],
        "relative": float(group["lr"]) * float(update.norm() / w.norm()),
        "surprise": statistics(g / root)["rms"],
    }


def adam_updates(model, optimizer):
    """What the optimizer has just done, by name."""
    names = {parameter: name for name, parameter in model.named_parameters()}
    return {
        names[p]: adam_update(
            p,
            p.grad,
            state["exp_avg"],
            state.get("max_exp_avg_sq", state["exp_avg_sq"]),
            group,
            float(state["step"]),
        )
        for group in optimizer.param_groups
        for p in group["params"]
        if (state := optimizer.state.get(p))
    }


def assert_updates(daemon, step, expected):
    rows = {row["tensor"]: row for row in daemon.steps("--updates") if row["step"] == step}
    assert rows.keys() == expected.keys() and rows
    for name, right in expected.items():
        assert {key: rows[name][key] for key in right} == pytest.approx(right, 1e-4, 0), name


def logit_bounds(query, key, scale=None):
    """For each head of [batch, head, token, width]."""
    query, key = query.detach().cpu().double(), key.detach().cpu().double()
    key = key.repeat_interleave(query.shape[1] // key.shape[1], 1)
    scale = query.shape[-1] ** -0.5 if scale is None else abs(scale)
    return scale * query.norm(dim=-1).amax((0, 2)) * key.norm(dim=-1).amax((0, 2))


def expert_loads(chosen, experts):
    return chosen.flatten().cpu().bincount(minlength=experts).double() * experts / chosen.numel()


def assert_reading(got, values, copies=1):
    """`got` is a row of a few `values` that were worked out in float32."""
    expected = statistics(values)
    assert got["count"] == copies * expected["count"]
    for name in ("min", "max", "mean", "rms"):
        assert got[name] == pytest.approx(expected[name], rel=1e-4, abs=0), name
