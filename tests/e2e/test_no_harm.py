"""Watching changes nothing: not in unusual models, not in copies, not in child processes."""

import copy
import dataclasses
import gc
import io
import os
import pickle
import shutil
import sys
import threading
import types
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

import gradwatch
from harness import eventually
from harness.models import Model, at, batch, break_forward, loss_of, train
from harness.oracle import EVERY_SIGNAL, assert_matches, total_norm
from harness.ranks import Ranks, run_ranks

NO_RESULT = types.SimpleNamespace(overflow=False, grad_norm=0)


@dataclasses.dataclass
class Boxed:
    hidden: torch.Tensor
    note: str


class Packs(nn.Module):
    def __init__(self, pack):
        super().__init__()
        self.linear = nn.Linear(8, 8)
        self.pack = pack

    def forward(self, x):
        return self.pack(self.linear(x))


class Unusual(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.sparse = nn.Embedding(50, 8, sparse=True)
        self.linear = nn.Linear(8, 8)
        self.relu = nn.ReLU(inplace=True)
        self.shared = self.shared_again = nn.Linear(8, 8)
        self.as_tuple = Packs(lambda y: (None, y, [2 * y, y.argmax()]))
        self.as_dict = Packs(lambda y: {"hidden": y})
        self.as_dataclass = Packs(lambda y: Boxed(y, "note"))
        self.as_none = Packs(lambda y: None)
        self.half_width = nn.Linear(8, 8, dtype=torch.bfloat16)
        self.double_width = nn.Linear(8, 8, dtype=torch.float64)
        self.empty = nn.Parameter(torch.zeros(0, 3))
        self.frozen = nn.Parameter(torch.ones(8), requires_grad=False)

    def forward(self, tokens):
        x = self.relu(self.linear(self.sparse(tokens)))
        y = self.shared(x)
        y += self.shared_again(x)
        _, y, (doubled, _) = self.as_tuple(y)
        y = self.as_dataclass(self.as_dict(y + doubled)["hidden"]).hidden
        self.as_none(y)
        y = self.half_width((y * self.frozen).bfloat16())
        return self.double_width(y.double()).sum() + self.empty.sum()


def test_unusual_models_train_unchanged_and_are_all_observed(daemon, caplog):
    tokens = batch(0)
    plain, model = Unusual(), Unusual()
    plain.relu.inplace = False
    seen = []

    def keep(module, args, output):
        output.retain_grad()
        seen.append(output)

    plain.linear.register_forward_hook(keep)
    plain(tokens).backward()
    with gradwatch.Watch(model) as watch:
        model(tokens).backward()
        result = watch.step()

    assert caplog.messages == []
    assert float(result.grad_norm) == pytest.approx(total_norm(p.grad for p in plain.parameters()))
    grads = daemon.tensors("grad")
    for (name, expected), got in zip(plain.named_parameters(), model.parameters(), strict=True):
        if expected.grad is None:
            assert got.grad is None and name not in grads
        else:
            assert torch.equal(got.grad.to_dense(), expected.grad.to_dense())
            assert_matches(grads[name], expected.grad, indices=not expected.grad.is_sparse)
    assert grads["empty"]["count"] == 0

    activations, gradients = daemon.tensors("activation"), daemon.tensors("activation_grad")
    modules = {name for name, _ in model.named_children()} - {"as_none"}
    assert set(activations) == set(gradients) == modules | {"as_tuple[2][0]"}
    assert_matches(activations["linear"], seen[0])
    assert_matches(gradients["linear"], seen[0].grad)
    assert activations["shared"]["count"] == 2 * seen[0].numel()
    assert_matches(gradients["double_width"], torch.ones(4, 6, 8))  # From .sum(): stride 0.


def traces(model):
    found = [
        (name, table)
        for name, module in model.named_modules()
        for table, value in vars(module).items()
        if ("hook" in table and value) or table.startswith("__")
    ]
    return found + [n for n, p in model.named_parameters() if p._post_accumulate_grad_hooks]


def saved_and_loaded(model):
    file = io.BytesIO()
    torch.save(model, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def copies(rank):
    inner = Model()
    model = DDP(inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    watch = gradwatch.Watch(model, optimizer)
    train(model, optimizer, watch, 1, rank)
    assert b"gradwatch" not in pickle.dumps((inner, optimizer))
    for twin in (copy.deepcopy(inner), pickle.loads(pickle.dumps(inner)), saved_and_loaded(inner)):
        assert traces(twin) == []
        assert torch.equal(twin.head.weight, inner.head.weight)
        break_forward(twin.blocks[0].up)
        loss_of(twin, batch(0)).backward()
    assert traces(copy.deepcopy(model).module) == []
    train(model, optimizer, watch, range(1, 2), rank)
    assert traces(inner) != []
    watch.close()
    watch.close()
    assert traces(inner) == [] and not optimizer._optimizer_step_post_hooks
    assert not model._forward_hooks and not model._forward_pre_hooks
    loss_of(model, batch(2)).backward()


def test_copies_and_pickles_carry_no_trace_and_close_leaves_none(daemon):
    run_ranks(copies, 2)
    head = daemon.tensors("activation", step=1)["head"]
    assert (head["count"], head["nan"]) == (2 * 4 * 6 * 23, 0)


def snapshot(*objects):
    """What each has, and what is in its tables of hooks."""
    return [
        {key: dict(value) if "hook" in key and isinstance(value, dict) else id(value)}
        for each in objects
        for key, value in vars(each).items()
        if callable(value) or "hook" in key
    ]


def closed(rank, folder):
    model = DDP(Model())
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, types.SimpleNamespace(step=lambda *_: NO_RESULT), 2, rank)
    optimizers = sys.modules["torch.optim.optimizer"]
    theirs = [*model.modules(), optimizer, torch, torch.autograd, nn.Module, nn.modules.module]
    theirs += [optimizers, torch.nn.functional, sys, threading, shutil, dist.distributed_c10d]
    before, threads = snapshot(*theirs), set(threading.enumerate())
    options = {"on_incident": id, "log": lambda *_: None, "capture": folder, "stop_on": "critical"}
    with gradwatch.Watch(model, optimizer, every=EVERY_SIGNAL, **options) as watch:
        train(model, optimizer, watch, 3, rank)
        assert snapshot(*theirs) != before
    assert snapshot(*theirs) == before
    assert traces(model.module) == [] and torch._C._len_torch_function_stack() == 0
    eventually(lambda: set(threading.enumerate()) == threads)
    alive = weakref.ref(watch._session)
    del watch
    gc.collect()
    assert alive() is None


def test_after_close_nothing_of_ours_is_left(daemon, folder):
    run_ranks(closed, 2, folder)


def test_what_release_0_1_pickled_still_loads():
    watch = pickle.loads(b"cgradwatch._watch\nCopiedWatch\n(tR.")
    assert watch.probe("hidden", 3) == 3
    assert pickle.loads(b"cgradwatch._summary\nSummary\n.") is gradwatch.Summary
    assert pickle.loads(b"cgradwatch._result\nStepResult\n.") is gradwatch.StepResult


def test_a_dropped_watch_closes_and_frees_the_model(daemon):
    model = Model()
    gradwatch.Watch(model)
    assert traces(model) == []
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_no_activation_is_kept_alive(daemon):
    model = Model()
    outputs = []
    model.blocks[0].register_forward_hook(lambda _, args, y: outputs.append(weakref.ref(y)))
    gc.disable()
    try:
        with gradwatch.Watch(model):
            loss_of(model, batch(0)).backward()
            assert outputs[0]() is None
    finally:
        gc.enable()


class CollectsGarbage(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        gc.collect()
        return batch(index)


def with_workers(rank, method, folder):
    model = DDP(Model())
    garbage = gradwatch.Watch(Model(), job="garbage")
    garbage.cycle = garbage
    gc.disable()  # So that it is the workers that collect it.
    del garbage
    with gradwatch.Watch(model) as watch:
        for _ in range(2):
            for tokens in torch.utils.data.DataLoader(
                CollectsGarbage(), batch_size=None, num_workers=1, multiprocessing_context=method
            ):
                loss_of(model, tokens).backward()
                watch.step()
        if (child := os.fork()) == 0:
            model.module(batch(0))
            watch.close()
            del watch
            gc.collect()
            sys.stderr.flush()
            os._exit(0)
        assert os.waitpid(child, 0)[1] == 0
        loss_of(model, tokens).backward()
        watch.step()
        eventually((folder / "checked").exists, 200)


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_dataloader_workers_cause_no_hang_and_no_goodbye(daemon, folder, method):
    with Ranks(with_workers, 2, method, folder) as ranks:
        eventually(lambda: daemon.metric("steps_total", training_job="job") == 9, 200)
        assert daemon.metric("verdict", training_job="job", verdict="healthy") == 1
        assert daemon.metric("ranks_connected", training_job="garbage") == 2
        (folder / "checked").touch()
        ranks.results()
        assert ranks.messages(0) == ranks.messages(1) == []
    assert daemon.metric("verdict", training_job="job", verdict="finished") == 1
    assert daemon.incidents() == []


def plant(session, where):
    """An error in a hook's call of the device, in staging, or when the step ends."""

    def fail(*arguments):
        raise MemoryError("planted")

    if where == "hook":
        session.readers.passes.loss_scale = lambda: "no number"
    else:
        owner = session.readers.gradients if where == "cast" else session.readers
        setattr(owner, where, fail)


def failing_collection(rank, method):
    inner = Model()
    model = DDP(inner)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    with gradwatch.Watch(model, optimizer) as watch:
        results = train(model, optimizer, watch, 2, rank)
        if rank == 1 and method:
            plant(watch._session, method)
        fault = at(5, break_forward, inner.blocks[0].up) if rank == 1 else None
        return results + train(model, optimizer, watch, range(2, 7), rank, fault, skip_bad=True)


@pytest.mark.parametrize("method", ["hook", "cast", "finish"])
def test_an_internal_error_switches_collection_off_and_the_rank_still_votes(daemon, method):
    with Ranks(failing_collection, 2, method) as ranks:
        first, second = ranks.results()
        assert ranks.messages(0) == []
        (line,) = ranks.messages(1)
    assert "collection is off" in line and (method == "hook" or "planted" in line)
    assert sorted(each["kind"] for each in daemon.incidents()) == ["overflow", "unwatched"]
    healthy, _ = run_ranks(failing_collection, 2, None)
    assert first == second
    assert [flag for flag, _ in first] == [step == 5 for step in range(7)]
    assert [norm for _, norm in first] == pytest.approx([norm for _, norm in healthy], rel=1e-6)
