"""Megatron's own tensor-parallel layers, data-parallel wrapper and optimizers, moved to the CPU."""

import contextlib
import importlib.util

import pytest
import torch
from torch import nn

import gradwatch
from harness.models import Model, batch, break_backward, loss_of, place
from harness.oracle import adam_updates, assert_close, assert_updates, total_norm
from harness.pauses import dawdle, start_impatient
from harness.ranks import Ranks, run_ranks

pytestmark = pytest.mark.skipif(
    not importlib.util.find_spec("megatron"), reason="needs megatron-core"
)


class CudaMeansCpu(torch.overrides.TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if str(kwargs.get("device")).startswith("cuda"):
            kwargs["device"] = "cpu"
        if function is torch.Tensor.type and len(args) == 1:
            return function(*args).replace("torch.", "torch.cuda.")  # It asserts on this name.
        return args[0] if function is torch.Tensor.cuda else function(*args, **kwargs)


class First(nn.Module):
    """Megatron's layers return their bias too."""

    def __init__(self, layer):
        super().__init__()
        self.weight, self.bias, self.layers = layer.weight, layer.bias, [layer]

    def forward(self, x):
        return self.layers[0](x)[0]


def split_model(config):
    from megatron.core import parallel_state
    from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

    model = Model()
    part, parts = parallel_state.get_tensor_model_parallel_rank(), config.tensor_model_parallel_size
    common = {"config": config, "init_method": nn.init.zeros_, "bias": True, "skip_bias_add": False}
    for block in model.blocks:
        up = ColumnParallelLinear(16, 32, **common)
        down = RowParallelLinear(32, 16, input_is_parallel=True, **common)
        up.weight.data.copy_(block.up.weight.chunk(parts)[part])
        up.bias.data.copy_(block.up.bias.chunk(parts)[part])
        down.weight.data.copy_(block.down.weight.chunk(parts, 1)[part])
        down.bias.data.copy_(block.down.bias)
        block.up, block.down = First(up), First(down)
    model.config = config
    return model


@contextlib.contextmanager
def on_cpu(**layout):
    vars(torch.jit).setdefault("script", lambda function: function)  # Gone from newer PyTorch.
    from megatron.core import parallel_state

    torch.cuda.current_device = lambda: "cpu"
    with CudaMeansCpu():
        parallel_state.initialize_model_parallel(**layout)
        yield parallel_state


def configure(**settings):
    from megatron.core.transformer import TransformerConfig

    usual = {"num_layers": 1, "hidden_size": 16, "num_attention_heads": 2}
    return TransformerConfig(use_cpu_initialization=True, **usual | settings)


def prepare(config, modules, distributed=False, layer_wise=False):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.optimizer.layer_wise_optimizer import LayerWiseDistributedOptimizer
    from megatron.core.process_groups_config import ProcessGroupCollection

    wrapping = DistributedDataParallelConfig(use_distributed_optimizer=distributed)
    chunks = [DistributedDataParallel(config, wrapping, module) for module in modules]
    settings = OptimizerConfig(
        lr=1e-3, clip_grad=0.01, use_distributed_optimizer=distributed and not layer_wise
    )
    optimizer = get_megatron_optimizer(settings, chunks)
    if layer_wise:  # What distributed Muon runs in.
        groups = ProcessGroupCollection.use_mpu_process_groups()
        optimizer = LayerWiseDistributedOptimizer(optimizer.chained_optimizers, settings, groups)
        optimizer.allgather_params = optimizer.broadcast_params  # gloo gathers only equal sizes.
    return chunks, optimizer


def training(rank, tensor_parallel, distributed, layer_wise, fault):
    with on_cpu(tensor_model_parallel_size=tensor_parallel) as parallel_state:
        config = configure(tensor_model_parallel_size=tensor_parallel)
        inner = split_model(config)
        (model,), optimizer = prepare(config, [inner], distributed, layer_wise)
        norms = []
        with gradwatch.megatron.attach(
            [model], optimizer, every={"param": 1, "update": 1}
        ) as watch:
            for step in range(3):
                model.zero_grad_buffer()
                optimizer.zero_grad()
                if (step, rank, fault) == (2, 1, "nan"):
                    break_backward(inner.blocks[2].norm)
                loss = loss_of(model, batch(step, parallel_state.get_data_parallel_rank()))
                loss.backward()
                watch.add_loss(loss)
                model.finish_grad_sync()
                if (step, rank, fault) == (2, 1, "drift"):
                    inner.norm.weight.main_grad.mul_(2)
                norms.append(float(optimizer.step()[1]))
    return norms


def second_update():
    model = Model().double()
    groups = [{"params": [p], "weight_decay": 0.01 * (p.ndim - 1)} for p in model.parameters()]
    optimizer = torch.optim.AdamW(groups)
    for step in range(2):
        optimizer.zero_grad()
        (sum(loss_of(model, batch(step, rank)) for rank in range(2)) / 2).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
        optimizer.step()
    return adam_updates(model, optimizer)


@pytest.mark.parametrize(
    ("size", "tensor_parallel", "distributed", "layer_wise"),
    [(2, 1, True, False), (2, 1, False, True), (4, 2, False, False), (4, 2, True, False)],
)
def test_the_norm_is_megatrons_own_and_a_planted_nan_is_traced(
    daemon, size, tensor_parallel, distributed, layer_wise
):
    norms = run_ranks(training, size, tensor_parallel, distributed, layer_wise, "nan")[0]
    model = Model().double()
    (sum(loss_of(model, batch(0, rank)) for rank in range(2)) / 2).backward()
    true = total_norm(p.grad for p in model.parameters())
    assert daemon.steps()[0]["grad_norm"] == pytest.approx(true, 1e-5) == norms[0]
    merged = daemon.tensors("grad")
    for name, parameter in model.named_parameters():
        assert_close(merged[name], parameter.grad)
    assert_updates(daemon, 1, second_update())
    assert place(daemon.incidents("critical")[0]) == (2, 1, "backward", "blocks.2")
    assert [each for each in daemon.incidents() if each["first_step"] < 2] == []


@pytest.mark.parametrize("distributed", [False, True])
def test_tensor_parallel_copies_are_compared(daemon, distributed):
    run_ranks(training, 2, 2, distributed, False, "drift")
    (incident,) = daemon.incidents()
    assert (incident["kind"], incident["severity"]) == ("replica_mismatch", "warning")
    assert (incident["first_step"], incident["origin"]["tensor"]) == (2, "norm.weight")


def in_chunks(rank, folder):
    """Two stages of two chunks of Megatron's own blocks. Their layers have only a norm."""
    layout = {"pipeline_model_parallel_size": 2, "virtual_pipeline_model_parallel_size": 2}
    with on_cpu(**layout):
        from megatron.core import dist_checkpointing
        from megatron.core.transformer.spec_utils import ModuleSpec
        from megatron.core.transformer.torch_norm import WrappedTorchNorm
        from megatron.core.transformer.transformer_block import (
            TransformerBlock,
            TransformerBlockSubmodules,
        )
        from megatron.core.transformer.transformer_layer import (
            TransformerLayer,
            TransformerLayerSubmodules,
        )

        config = configure(num_layers=8, pipeline_dtype=torch.float32, **layout)
        norm_alone = TransformerLayerSubmodules(input_layernorm=WrappedTorchNorm)
        layer = ModuleSpec(TransformerLayer, submodules=norm_alone)
        blocks = [
            TransformerBlock(config, TransformerBlockSubmodules([layer] * 2), vp_stage=chunk)
            for chunk in range(2)
        ]
        chunks, optimizer = prepare(config, blocks)
        with gradwatch.megatron.attach(chunks, optimizer, activations=["*layernorm"]):
            for chunk, block in zip(chunks, blocks, strict=True):
                for layer in block.layers:
                    # Each layer's gradient and output show which one it is.
                    layer.input_layernorm.bias.data.fill_(layer.layer_number)
                    output = layer.input_layernorm(torch.zeros(1, 16))
                    (output.sum() * layer.layer_number).backward()
                chunk.finish_grad_sync()
            optimizer.step()
            dist_checkpointing.save({"slow": Slow()}, str(folder))


class Slow:
    def __reduce__(self):
        if not vars(self):
            self.waited = dawdle()
        return int, ()


def test_layers_have_their_global_numbers_and_saving_is_no_stall(stopped_daemon, folder):
    daemon = start_impatient(stopped_daemon)
    (folder / "checkpoint").mkdir()
    run_ranks(in_chunks, 2, folder / "checkpoint")
    gradients, outputs = daemon.tensors("grad"), daemon.tensors("activation")
    names = [f"layers.{number}.input_layernorm" for number in range(8)]
    assert [gradients[f"{name}.bias"]["mean"] for name in names] == list(range(1, 9))
    assert [outputs[name]["mean"] for name in names] == list(range(1, 9))
    assert daemon.incidents() == []


def with_experts(rank):
    with on_cpu(expert_model_parallel_size=2):
        from megatron.core.process_groups_config import ProcessGroupCollection
        from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
        from megatron.core.transformer.mlp import MLPSubmodules
        from megatron.core.transformer.moe.experts import SequentialMLP

        config = configure(num_moe_experts=4, expert_model_parallel_size=2, add_bias_linear=False)
        layers = MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)
        groups = ProcessGroupCollection.use_mpu_process_groups()
        experts = SequentialMLP(2, config, layers, pg_collection=groups)
        (model,), optimizer = prepare(config, [experts])
        with gradwatch.megatron.attach(model, optimizer):
            for number, expert in enumerate(experts.local_experts, 2 * rank):
                for parameter in expert.parameters():
                    parameter.main_grad.fill_(number)
            return float(optimizer.step()[1])


def test_experts_have_their_global_numbers(daemon):
    norm, _ = run_ranks(with_experts, 2)
    gradients = daemon.tensors("grad")
    names = [f"local_experts.{number}.linear_fc1.weight" for number in range(4)]
    assert [gradients[name]["mean"] for name in names] == [0, 1, 2, 3]
    assert daemon.steps()[0]["grad_norm"] == pytest.approx(norm, 1e-5)


def refused(rank):
    with on_cpu():
        config = configure()
        with pytest.raises(ValueError, match="distributed Muon"):
            gradwatch.megatron.attach(*prepare(config, [split_model(config)], True, True))
        with pytest.raises(TypeError, match="step must be a function"):
            gradwatch.megatron.attach(*prepare(config, [split_model(config)]), step=0)


def test_what_cannot_be_measured_is_refused_by_name():
    run_ranks(refused, 1)


def with_graphs(rank):
    with on_cpu():
        config = configure()
        inner = split_model(config)
        inner.blocks[1].cudagraph_manager = object()
        (model,), optimizer = prepare(config, [inner])
        with gradwatch.megatron.attach([model], optimizer, activations="all"):
            loss_of(model, batch(0)).backward()
            model.finish_grad_sync()
            optimizer.step()
            graphed = inner.blocks[1].modules()
            return [each for each in graphed if each._forward_hooks or each._forward_pre_hooks]


def test_layers_in_its_cuda_graphs_get_no_hooks_which_it_would_assert_on(daemon):
    with Ranks(with_graphs, 1) as ranks:
        assert ranks.results() == [[]]
        (line,) = ranks.messages(0)
    assert "CUDA graphs" in line and "blocks.2" in daemon.tensors("activation")
    assert "blocks.1.up.weight" in daemon.tensors("grad")


def with_a_bad_step(rank, options):
    with on_cpu():
        config = configure()
        inner = split_model(config)
        (model,), optimizer = prepare(config, [inner])
        applied = []
        with (
            contextlib.suppress(SystemExit),
            gradwatch.megatron.attach([model], optimizer, **options),
        ):
            for step in range(4):
                model.zero_grad_buffer()
                optimizer.zero_grad()
                fault = break_backward(inner.blocks[2].norm) if (step, rank) == (2, 1) else None
                loss_of(model, batch(step, rank)).backward()
                model.finish_grad_sync()
                applied.append(optimizer.step()[0])
                if fault:
                    fault.remove()
    return applied


@pytest.mark.parametrize(
    ("options", "applied"),
    [({"skip_overflow": True}, [True, True, False, True]), ({"stop_on": "critical"}, [True, True])],
)
def test_every_rank_skips_or_stops_at_a_bad_step(daemon, options, applied):
    with Ranks(with_a_bad_step, 2, options) as ranks:
        assert ranks.results() == [applied, applied]
    assert [each["kind"] for each in daemon.incidents()] == ["overflow"]
