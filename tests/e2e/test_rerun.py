"""`watch.rerun`: the operator, the line, and whether it was the data or the machine."""

import copy
import ctypes
import inspect
import math
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import gradwatch
from harness.oracle import total_norm
from harness.ranks import Ranks, needs_fsdp2, run_ranks

WIDTH, ROWS = 8, 6


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.dropout = nn.Linear(WIDTH, WIDTH), nn.Dropout(0.3)
        self.floor, self.flips = 1.0, []

    def forward(self, x):
        y = self.dropout(self.linear(x))
        masked = y.masked_fill(torch.arange(WIDTH) > 5, -math.inf).softmax(-1)
        y = torch.sqrt(y.square() + self.floor)  # At 0, which dropout makes, it has no derivative.
        if self.flips:
            y = y * self.flips.pop()
        return x + 0.1 * y + masked


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.blocks = nn.ModuleList(Block() for _ in range(3))

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        return x.square().mean()


def line_with(text):
    lines, first = inspect.getsourcelines(Block.forward)
    return f"{__file__}:{first + next(i for i, line in enumerate(lines) if text in line)}"


def plan_of(trial):
    draw = random.Random(trial)
    return ("sample", "derivative", "flip")[trial % 3], *map(draw.randrange, (2, 3, ROWS, 2))


def trials(rank, layout, reruns):
    net = Net()
    if layout == "fsdp2":
        from torch.distributed.fsdp import fully_shard

        mesh = torch.distributed.init_device_mesh("cpu", (2,))
        for module in (*net.blocks, net):
            fully_shard(module, mesh=mesh)
    model = nn.parallel.DistributedDataParallel(net) if layout == "ddp" else net
    optimizer = torch.optim.Adam(net.parameters(), 1e-3)
    torch.manual_seed(rank)
    found = []
    with gradwatch.Watch(model, optimizer, job=f"reruns-{reruns}") as watch:
        for step in range(30 * 12):
            fault, where, block, row, micro_batch = plan_of(step // 12)
            inputs = torch.randn(2, ROWS, WIDTH)
            if step % 12 == 1 and rank == where:
                if fault == "sample":
                    inputs[micro_batch, row, 0] = math.nan
                net.blocks[block].floor = 0.0 if fault == "derivative" else 1.0
                net.blocks[block].flips = [math.inf] if fault == "flip" else []

            def passes(inputs=inputs):
                for x in inputs:
                    loss = model(x)
                    loss.backward()
                return loss

            result = watch.step(passes(), step)
            if result.overflow and reruns:
                found.append(watch.rerun(passes))
                assert not math.isfinite(sum(float(local(p.grad).sum()) for p in net.parameters()))
            if not result.overflow:
                optimizer.step()
            optimizer.zero_grad()
            net.blocks[block].floor = 1.0
    return found, {key: local(value) for key, value in net.state_dict().items()}


def local(tensor):
    return getattr(tensor, "_local_tensor", tensor)


@pytest.mark.parametrize(
    "layout", ["ddp", pytest.param("fsdp2", marks=[needs_fsdp2, pytest.mark.long])]
)
def test_it_tells_the_data_the_model_and_the_machine_apart(daemon, layout):
    (found, weights), (others, _) = run_ranks(trials, 2, layout, True)
    (_, untouched), _ = run_ranks(trials, 2, layout, False)
    assert all(torch.equal(weights[key], untouched[key]) for key in weights)
    assert found == others and len(found) == 30
    incidents = [each for each in daemon.overflows() if each["job"] == "reruns-True"]
    for trial, (rerun, incident) in enumerate(zip(found, incidents, strict=True)):
        fault, rank, block, row, micro_batch = plan_of(trial)
        origin = incident["origin"]
        assert (origin["repeated"], origin["source"]) == (rerun.repeated, rerun.source)
        assert (incident["first_step"], origin["rank"]) == (12 * trial + 1, rank)
        if fault == "flip":
            assert (rerun.repeated, rerun.operator) == (False, None)
            assert "suspect the machine" in incident["message"]
            continue
        assert (rerun.repeated, rerun.same_bits, rerun.rank) == (True, True, rank)
        if fault == "sample":
            assert (rerun.only_read, rerun.source) == (True, line_with("self.linear"))
            assert (origin["sample"], origin["micro_batch"]) == (row, micro_batch)
        else:
            assert (origin["operator"], rerun.module) == ("SqrtBackward0", f"blocks.{block}")
            assert (rerun.only_read, rerun.source) == (False, line_with("sqrt"))


def rerun_of(model, closure, again=None, **options):
    with gradwatch.Watch(model, **options) as watch:
        watch.step(closure())
        return watch.rerun(again or closure)


class Scaled(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.weight, self.function = nn.Parameter(torch.ones(4)), function

    def forward(self, x):
        return self.function(x * self.weight).sum()


@torch.library.custom_op("test::padded_attention", mutates_args=())
def padded_attention(x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """As the GPU's memory-efficient attention, which pads its logsumexp with infinities."""
    return x.clone(), F.pad(x, (0, 28), value=math.inf)


padded_attention.register_autograd(
    lambda context, grad, _: grad * context.saved_tensors[0].exp().neg().exp()[:4],
    setup_context=lambda ctx, inputs, output: ctx.save_for_backward(output[1]),
)


class Kernel(torch.autograd.Function):
    """As one of Triton's, it writes to memory unseen by the dispatcher."""

    @staticmethod
    def forward(context, x):
        output = torch.empty_like(x)
        ctypes.memset(output.data_ptr(), 0xFF, output.nbytes)
        return output

    @staticmethod
    def backward(context, grad):
        return grad


MASK = torch.tensor([0, 0, -math.inf, -math.inf])
CASES = {
    "after a mask": (lambda y: (y + MASK).softmax(0).sub(1).log(), "aten.log"),
    "after a mask made by log": (
        lambda y: (y + MASK.exp().log()).softmax(0).sub(1).rsqrt(),
        "aten.rsqrt",
    ),
    "a row that is all masked": (lambda y: (y + MASK + MASK.flip(0)).softmax(0), "aten._softmax"),
    "after an overflow that is clamped": (
        lambda y: (y * 1e38 * 9).clamp(max=2).acos(),
        "aten.acos",
    ),
    "in place": (lambda y: y.mul_(200).exp_() * 0, "aten.exp_"),
    "in backward": (lambda y: (y - 1) ** 0.5, "PowBackward0"),
    "after padded attention": (lambda y: (padded_attention(y)[0] - 1).sqrt(), "SqrtBackward0"),
    "a custom kernel": (lambda y: Kernel.apply(y).square(), "a custom kernel"),
    "recomputed": (
        lambda y: torch.utils.checkpoint.checkpoint(
            lambda z: (z - 1).sqrt(), y, use_reentrant=False
        ),
        "SqrtBackward0",
    ),
}


@pytest.mark.parametrize("name", CASES)
def test_only_a_value_that_matters_is_blamed(name):
    function, operator = CASES[name]
    model = Scaled(function)

    def closure():
        loss = model(torch.ones(4))
        loss.backward()
        return loss

    found = rerun_of(model, closure)
    assert (found.operator, found.repeated) == (operator, True)
    assert found.source.startswith(__file__)


def test_another_batch_or_a_late_call_never_blames_the_machine(daemon, caplog):
    model = Scaled(torch.log)
    bad, good = -torch.ones(4), torch.ones(4)

    def closure(x):
        loss = model(x)
        loss.backward()
        return loss

    assert rerun_of(model, lambda: closure(bad), lambda: closure(good)).repeated is None
    assert "proves nothing" in daemon.overflows()[0]["message"]
    assert rerun_of(model, lambda: closure(good)).repeated is None

    optimizer = torch.optim.SGD(model.parameters())
    with gradwatch.Watch(model, optimizer) as watch:
        with pytest.raises(RuntimeError, match="needs a step"):
            watch.rerun(list)
        watch.step(closure(bad))
        optimizer.step()
        assert watch.rerun(lambda: closure(bad)).repeated is None
    assert "before the optimizer's step" in caplog.text


@pytest.mark.parametrize("moved", ["input", "buffer"])
def test_a_step_that_changes_what_it_reads_never_blames_the_machine(moved):
    model, x = Scaled(lambda y: 1 / (y + model.offset)), torch.zeros(4)
    model.register_buffer("offset", torch.zeros(4))

    def closure():
        loss = model(x * 1 if moved == "buffer" else x)
        loss.backward()
        (x if moved == "input" else model.offset).add_(1)
        return loss

    assert rerun_of(model, closure).repeated is None


def test_a_closure_that_raises_leaves_all_as_it_was(daemon):
    model, x = nn.Sequential(nn.BatchNorm1d(WIDTH), Net()), torch.randn(ROWS, WIDTH)

    def closure():
        model(x).backward()
        raise KeyError

    with gradwatch.Watch(model) as watch:
        model(x).backward()
        watch.step()
        before = [torch.get_rng_state(), *copy.deepcopy([*model.buffers()])]
        before += [p.grad.clone() for p in model.parameters()]
        with pytest.raises(KeyError):
            watch.rerun(closure)
        after = [torch.get_rng_state(), *model.buffers(), *(p.grad for p in model.parameters())]
        assert all(map(torch.equal, before, after))


def short_of_memory(rank):
    model = nn.parallel.DistributedDataParallel(Net())
    with gradwatch.Watch(model) as watch:

        def passes():
            model(torch.full((ROWS, WIDTH), math.nan)).backward()

        def again():
            loss = model(torch.full((ROWS, WIDTH), math.nan))
            if rank == 1:
                raise torch.OutOfMemoryError("planted")
            loss.backward()

        watch.step(passes())
        found = watch.rerun(again)
        model.zero_grad()
        model(torch.ones(ROWS, WIDTH) * rank).backward()
        return found, float(watch.step().grad_norm), total_norm(p.grad for p in model.parameters())


def test_all_ranks_give_up_a_rerun_that_fails_on_one(daemon):
    with Ranks(short_of_memory, 2) as ranks:
        for found, norm, true in ranks.results():
            assert found.repeated is None and norm == pytest.approx(true, rel=1e-6)
        assert [len(ranks.messages(rank)) for rank in range(2)] == [0, 1]


def test_flex_attention_is_traced():
    from torch.nn.attention.flex_attention import flex_attention

    def attend(y):
        with torch.no_grad():  # A CPU has no backward pass for it.
            x = y.detach().expand(1, 1, 16, 4).repeat(1, 1, 1, 4)
            mixed = flex_attention(x, x, x)
        return (y - 2 * mixed.mean()).log()

    model = Scaled(attend)

    def closure():
        loss = model(torch.ones(4))
        loss.backward()
        return loss

    assert rerun_of(model, closure).operator == (None if torch.__version__ < "2.7" else "aten.log")


def test_a_captured_batch_is_rerun_later(daemon, folder):
    class Rare(nn.Linear):
        def forward(self, x):
            return (F.dropout(super().forward(x), 0.002).abs()).log().mean()

    torch.manual_seed(0)
    model = Rare(4, 4)
    with gradwatch.Watch(model, capture=folder / "captures") as watch:
        for step in range(1000):
            x = torch.randn(2, 4)
            watch.note(id=[step, -step], y=x * 2)
            loss = model(x)
            loss.backward()
            if not watch.step(loss, step).grad_norm.isfinite():
                break
            model.zero_grad()
    (path,) = (folder / "captures").glob(f"step-{step}-*")  # A spike may have come before it.
    assert (path.stat().st_mode & 0o777, path.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    assert torch.load(path, weights_only=True)["step"] == step > 0
    capture = gradwatch.load_capture(path)
    (inputs,) = capture.inputs
    assert torch.equal(inputs.args[0], x) and torch.equal(capture.notes[0]["y"], x * 2)
    with gradwatch.Watch(model) as watch:
        found = watch.rerun(lambda: model(*inputs.args).backward(), capture)
    assert (found.repeated, found.operator) == (True, "LogBackward0")


def test_it_names_the_projection_that_overflows_in_flan_t5(daemon):
    transformers = pytest.importorskip("transformers")
    name = "google/flan-t5-small"
    try:
        model = transformers.AutoModelForSeq2SeqLM.from_pretrained(name).train()
        tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    except OSError:
        pytest.skip(f"{name} cannot be downloaded")
    batch = tokenizer(
        ["Translate to German: the house is small."],
        text_target=["Das Haus ist klein."],
        return_tensors="pt",
    )
    too_large = []
    for key, module in model.named_modules():
        if isinstance(module, nn.Linear):
            module.register_forward_hook(
                lambda _, args, out, key=key: (
                    None if out.isfinite().all() else too_large.append(key)
                )
            )

    def closure():
        with torch.autocast("cpu", torch.float16):
            loss = model(**batch).loss
        loss.backward()
        return loss

    torch.manual_seed(0)
    found = rerun_of(model, closure)
    assert found.module == too_large[0] and found.module.endswith("DenseReluDense.wo")
    assert (found.operator, found.repeated) == (
        "aten.mm",
        True,
    ) and "modeling_t5.py" in found.source
    assert found.module in daemon.run("explain")
