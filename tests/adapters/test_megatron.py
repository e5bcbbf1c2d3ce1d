"""Megatron's own tensor-parallel layers, data-parallel wrapper and optimizers, moved to the CPU."""

import importlib.util

import pytest
import torch
from torch import nn

import gradwatch
from harness.models import Model, batch, break_backward, loss_of, place
from harness.oracle import assert_close, total_norm
from harness.ranks import run_ranks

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


def training(rank, tensor_parallel, distributed):
    vars(torch.jit).setdefault("script", lambda function: function)  # Gone from newer PyTorch.
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
    from megatron.core.transformer import TransformerConfig

    torch.cuda.current_device = lambda: "cpu"
    with CudaMeansCpu():
        parallel_state.initialize_model_parallel(tensor_parallel)
        config = TransformerConfig(
            num_layers=1,
            hidden_size=16,
            num_attention_heads=2,
            tensor_model_parallel_size=tensor_parallel,
            use_cpu_initialization=True,
        )
        inner = split_model(config)
        wrapping = DistributedDataParallelConfig(use_distributed_optimizer=distributed)
        model = DistributedDataParallel(config, wrapping, inner)
        settings = OptimizerConfig(lr=1e-3, clip_grad=0.01, use_distributed_optimizer=distributed)
        optimizer = get_megatron_optimizer(settings, [model])
        norms = []
        with gradwatch.megatron.attach([model], optimizer) as watch:
            for step in range(2):
                model.zero_grad_buffer()
                optimizer.zero_grad()
                if step == 1 and rank == 1:
                    break_backward(inner.blocks[2].norm)
                loss = loss_of(model, batch(step, parallel_state.get_data_parallel_rank()))
                loss.backward()
                watch.add_loss(loss)
                model.finish_grad_sync()
                norms.append(float(optimizer.step()[1]))
    return norms


@pytest.mark.parametrize(("size", "tensor_parallel", "distributed"), [(2, 1, True), (4, 2, False)])
def test_the_norm_is_megatrons_own_and_a_planted_nan_is_traced(
    daemon, size, tensor_parallel, distributed
):
    norms = run_ranks(training, size, tensor_parallel, distributed)[0]
    model = Model().double()
    (sum(loss_of(model, batch(0, rank)) for rank in range(2)) / 2).backward()
    true = total_norm(p.grad for p in model.parameters())
    assert daemon.steps()[0]["grad_norm"] == pytest.approx(true, 1e-5) == norms[0]
    merged = daemon.tensors("grad")
    for name, parameter in model.named_parameters():
        assert_close(merged[name], parameter.grad)
    assert place(daemon.incidents("critical")[0]) == (1, 1, "backward", "blocks.2")
