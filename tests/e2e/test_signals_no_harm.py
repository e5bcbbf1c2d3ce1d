"""Looking for attention and routing changes no bit, compiles nothing, and leaves no mode behind."""

import contextlib
import functools
import threading

import pytest
import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack as modes
from torch.utils import checkpoint as checkpointing
from torch.utils._python_dispatch import TorchDispatchMode

import gradwatch
from gradwatch._torch.readers import compiled
from harness import eventually
from harness.models import RoutedBlock, large_batch, loss_of, routed_model
from harness.oracle import EVERY_SIGNAL

pytestmark = pytest.mark.usefixtures("daemon")


def run(model, watch, steps=3, optimizer=None, context=contextlib.nullcontext):
    for step in range(steps):
        model.zero_grad()
        with context():
            loss = loss_of(model, large_batch(step))
        loss.backward()
        if watch:
            watch.step(loss)
        if optimizer:
            optimizer.step()


def selective():
    saved = [torch.ops.aten.mm.default, torch.ops.aten.amax.default, torch.ops.aten.mul.Tensor]
    return checkpointing.create_selective_checkpoint_contexts(saved)


CHECKPOINTING = {
    "reentrant": {"use_reentrant": True},
    "non-reentrant": {"use_reentrant": False},
    "selective": {"use_reentrant": False, "context_fn": selective},
}


class Checkpointed(nn.Module):
    def __init__(self, block, options):
        super().__init__()
        self.block, self.options = block, options

    def forward(self, x):
        return checkpointing.checkpoint(self.block, x, **self.options)


@pytest.mark.parametrize("activations", ["blocks", "all"])
@pytest.mark.parametrize("way", ["plain", "autocast", *CHECKPOINTING])
def test_the_weights_are_the_same_to_the_bit(daemon, caplog, way, activations):
    def trained(watched):
        model = routed_model()
        model.blocks.append(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True))
        if way in CHECKPOINTING:
            model.blocks = nn.ModuleList(Checkpointed(b, CHECKPOINTING[way]) for b in model.blocks)
        optimizer = torch.optim.AdamW(model.parameters())
        options = {"every": EVERY_SIGNAL, "activations": activations}
        with gradwatch.Watch(model, **options) if watched else contextlib.nullcontext() as watch:
            autocast = functools.partial(torch.autocast, "cpu", enabled=way == "autocast")
            run(model, watch, 4, optimizer, autocast)
        return model.parameters()

    assert all(map(torch.equal, trained(False), trained(True)))
    assert caplog.messages == [] and modes() == []
    for kind, counts in (("attention_logit", [2, 4, 4]), ("expert_load", [4, 4])):
        assert sorted(row["count"] for row in daemon.tensors(kind, 3).values()) == counts


def test_an_attention_layer_in_eval_mode_keeps_its_fast_path(daemon):
    model = nn.Sequential(nn.TransformerEncoderLayer(16, 2, 16, batch_first=True), nn.Linear(16, 1))
    model.eval()[0].requires_grad_(False)
    x = torch.randn(2, 5, 16)
    expected = model(x)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        for step in range(6):
            model.train()[0].train(step in (1, 2))
            assert model[0].training or torch.equal(model(x), expected)
            model(x)
            watch.step()
    assert [step for step in range(6) if daemon.tensors("attention_logit", step)] == [1, 2]


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_under_the_mode(daemon, caplog, error):
    def fail(*_):
        assert len(modes()) == 1
        raise error

    model = routed_model()
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        run(model, watch, 1)
        for _ in range(3):
            with model.blocks[1].router.register_forward_hook(fail), pytest.raises(error):
                model(large_batch(0))
            assert modes() == [] or error is KeyboardInterrupt  # For which PyTorch runs no hook.
            model(large_batch(0))
            assert modes() == []
            run(model, watch, 1)
        with model.blocks[1].router.register_forward_hook(fail), pytest.raises(error):
            model(large_batch(0))
    assert modes() == [] and caplog.messages == []
    assert len(daemon.tensors("attention_logit", 3)) == 2


def test_a_pass_on_another_thread_and_a_mode_of_the_jobs_own(daemon, caplog):
    model, main = routed_model(), threading.current_thread()

    def meanwhile(*_):
        if threading.current_thread() is main:
            thread = threading.Thread(target=model, args=(large_batch(0),))
            thread.start()
            thread.join()

    model.blocks[0].router.register_forward_hook(meanwhile)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch, torch.device("cpu"):
        before = modes()
        run(model, watch, 4)
        assert modes() == before
    assert caplog.messages == [] and "blocks.0" in daemon.tensors("attention_logit", 3)


def test_tracing_in_a_step_that_is_due_finds_only_the_models_operations(caplog):
    class Attention(nn.Module):
        def forward(self, x):
            return x.softmax(-1).topk(2)[0]

    model = nn.Sequential(Attention())
    expected = torch.fx.symbolic_trace(model).code
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        model(torch.ones(2, 2, 2, 2))
        watch.step()
        assert torch.fx.symbolic_trace(model).code == expected
    assert caplog.messages == []


def test_no_value_is_read_on_the_host(daemon):
    """On a GPU each of these operators would wait for the device."""

    class Waits(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            waits = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            assert waits.isdisjoint(func.tags), func
            seen.add(func)
            return func(*args, **kwargs or {})

    model, seen = routed_model(), set()
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch, pytest.MonkeyPatch.context() as patch:
        run(model, watch, 1)
        patch.setattr("gradwatch._torch.private.without_dispatch_modes", contextlib.nullcontext)
        with Waits():
            model(large_batch(0))
        watch.step()
    assert torch.ops.aten.scatter_add_.default in seen
    assert len(daemon.tensors("attention_logit", 1)) == len(daemon.tensors("expert_load", 1)) == 2


def bend(x):
    return x.sin() + x


class CallsCompiled(RoutedBlock):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(super().forward(x))


@pytest.fixture
def graphs():
    """Those that `graphs.compile` has made."""

    class Graphs(list):
        def backend(self, graph, inputs):
            self.append(graph)
            return graph.forward

        def compile(self, target):
            return torch.compile(target, backend=self.backend)

    torch.compiler.reset()
    return Graphs()


@pytest.mark.parametrize("what", ["model", "forward", "blocks", "layers", "function"])
def test_nothing_is_compiled_again_and_eager_code_beside_compiled_code_is_silent(
    daemon, graphs, what
):
    model = routed_model()
    if what == "model":
        model = graphs.compile(model)
    elif what == "forward":
        model.forward = graphs.compile(model.forward)
    elif what == "function":  # Only the first block to call it makes a graph.
        function = graphs.compile(bend)
        model.blocks = nn.ModuleList(CallsCompiled(function) for _ in range(2))
    else:
        for block in model.blocks:
            target = block if what == "blocks" else block.router
            target.compile(backend=graphs.backend)
            target.forward = target.forward if what == "blocks" else graphs.compile(target.forward)
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        run(model, watch, 1)
        first = len(graphs)
        run(model, watch, 4)
        assert len(graphs) == first > 0
        eventually(lambda: daemon.metric("steps_total") == 5)
        is_read = compiled.available and what in ("model", "forward", "blocks")
        for kind in ("attention_logit", "expert_load"):
            assert (daemon.metric("tensors_silent", kind=kind) or 0) == (0 if is_read else 2)
            assert len(daemon.tensors(kind, 3)) == 2 * is_read


def test_a_function_that_was_compiled_before_the_watch_is_compiled_once_more(graphs, caplog):
    model = routed_model(0)
    function = torch.compile(bend, backend=graphs.backend, fullgraph=True)
    model.blocks.extend(CallsCompiled(function) for _ in range(2))
    expected = model(large_batch(0))
    with gradwatch.Watch(model, every=EVERY_SIGNAL) as watch:
        for _ in range(4):
            assert torch.equal(model(large_batch(0)), expected)
            watch.step()
    assert len(graphs) <= 2
    assert [each.message for each in caplog.records if each.name == "gradwatch"] == []


def test_a_step_that_is_compiled_whole_with_its_optimizer(daemon, graphs, caplog):
    model = routed_model(1)
    optimizer = torch.optim.AdamW(model.parameters())
    frames = torch._dynamo.utils.counters["frames"]
    with gradwatch.Watch(model, optimizer, every=dict.fromkeys(EVERY_SIGNAL, 5)) as watch:

        @graphs.compile
        def step(tokens):
            optimizer.zero_grad()
            loss_of(model, tokens).backward()
            watch.step()
            optimizer.step()

        for number in range(12):
            step(large_batch(number))
            if number == 2:
                first = len(graphs), frames["total"]
        assert (len(graphs), frames["total"]) == first
        eventually(lambda: daemon.metric("steps_total") == 12)
        assert daemon.metric("tensors_silent", kind="update") == 1
    assert [each.message for each in caplog.records if each.name == "gradwatch"] == []
