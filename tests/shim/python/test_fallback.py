"""With the kernels off, PyTorch supplies the flag and the norm."""

import math
import random

import pytest
import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import gradwatch
from gradwatch import _core
from gradwatch._torch.vote import fallback
from harness.models import Model, batch, loss_of
from harness.oracle import total_norm
from harness.ranks import Ranks

DTYPES = [torch.float32, torch.bfloat16, torch.float16, torch.float64]


@pytest.fixture(autouse=True)
def _off(monkeypatch):
    monkeypatch.setenv("GRADWATCH_DISABLE", "1")


def holding(gradients):
    model = nn.ParameterList(torch.empty_like(gradient) for gradient in gradients)
    for parameter, gradient in zip(model, gradients, strict=True):
        parameter.grad = gradient
    return model


@pytest.mark.parametrize("seed", range(40))
def test_random_gradients_match_float64(seed):
    choose = random.Random(seed).choice
    torch.manual_seed(seed)
    gradients = []
    for _ in range(choose([1, 2, 6])):
        dtype = choose(DTYPES)
        size = choose([1e-3, 1, 1e3] if dtype == torch.float16 else [1e-3, 1, 1e25])
        values = torch.randn(choose([1, 7, 700]), choose([1, 5, 500])) * size
        gradients.append(choose([values, values.t()]).to(dtype))
    fault = choose([None, None, math.nan, math.inf, -math.inf])
    if fault is not None:
        choose(gradients)[-1, -1] = fault
    with gradwatch.Watch(holding(gradients)) as watch:
        result = watch.step()
    assert bool(result.overflow) == (fault is not None)
    expected = total_norm(gradients) if fault is None else math.inf
    assert float(result.grad_norm) == pytest.approx(expected, rel=1e-4)


class Operations(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.count = self.most_bytes_made = 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        result = operation(*args, **kwargs or {})
        self.count += 1
        if not operation.is_view:
            made = [each.nbytes for each in tree_leaves(result) if torch.is_tensor(each)]
            self.most_bytes_made = max([self.most_bytes_made, *made])
        return result


@pytest.mark.parametrize("bad", [False, True])
def test_no_gradient_is_copied_and_more_of_them_take_no_more_operations(bad):
    counts = []
    for number in (4, 100):
        gradients = [torch.randn(200, 100).to(DTYPES[i % 2]) for i in range(number)]
        gradients[0][0, 0] = math.nan if bad else 0
        with gradwatch.Watch(holding(gradients)) as watch:
            watch.step()
            with Operations() as operations:
                watch.step()
        assert operations.most_bytes_made < gradients[1].nbytes / 10
        counts.append(operations.count)
    assert counts[0] == counts[1]


def with_no_kernels(rank, wrap):
    del _core.Rank.open
    for name in ("summarize", "count_exponents", "cuda_self_check"):
        delattr(_core, name)
    model = DDP(Model()) if wrap else Model()  # Without DDP, copies are found by comparing.
    with gradwatch.Watch(model) as watch:
        loss_of(model, batch(0)).backward()
        return float(watch.step().grad_norm), total_norm(p.grad for p in model.parameters())


@pytest.mark.parametrize("wrap", [False, True])
def test_the_off_switch_reaches_no_kernel(wrap):
    with Ranks(with_no_kernels, 2, wrap) as ranks:
        for rank, (norm, true) in enumerate(ranks.results()):
            assert norm == pytest.approx(true, rel=1e-5)
            (line,) = ranks.messages(rank)
            assert "GRADWATCH_DISABLE" in line


def test_a_guard_that_cannot_measure_says_that_nothing_is_trained(monkeypatch, caplog):
    def full(*arguments):
        raise torch.cuda.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr(fallback, "_norms", full)
    model = Model()
    with gradwatch.Watch(model, torch.optim.SGD(model.parameters())) as watch:
        guard = gradwatch.Guard(watch)
        loss_of(model, batch(0)).backward()
        said = []
        for _ in range(12):
            guard.step()
            said.append(sum("The model is not training" in line for line in caplog.messages))
    assert said == 4 * [0] + 8 * [1]
    assert guard.skipped_steps == 12
    assert any("CUDA out of memory" in line for line in caplog.messages)
