"""FSDP and DeepSpeed, as the Trainer and Lightning set them up.

Both would refuse most of this on a CPU, so their checks for a GPU are switched off.
"""

import os

import pytest
import torch

import gradwatch
from harness.engines import import_deepspeed
from harness.models import batch, break_backward, loss_of, place
from harness.oracle import total_norm
from harness.ranks import needs_fsdp2, run_ranks


class ActsOnCpu:
    """Accelerate's kinds of job, in which that of CPUs counts as one of an accelerator."""

    def __init__(self, kinds):
        self._kinds = kinds

    def __getattr__(self, name):
        return getattr(self._kinds, "MULTI_CPU" if name == "MULTI_MLU" else name)


def in_trainer(rank, folder, layout):
    os.environ.update(MASTER_ADDR="127.0.0.1", LOCAL_WORLD_SIZE="2")
    if layout == "deepspeed":
        import_deepspeed()
        zero = {"stage": 2, "reduce_bucket_size": 10_000}
        automatic = (
            "train_micro_batch_size_per_gpu",
            "gradient_accumulation_steps",
            "gradient_clipping",
        )
        options = {"deepspeed": {"zero_optimization": zero} | dict.fromkeys(automatic, "auto")}
    else:
        import accelerate

        accelerate.state.DistributedType = ActsOnCpu(accelerate.DistributedType)
        options = {"fsdp": True, "fsdp_config": {"version": 2}}
    from test_transformers import make_trainer, on

    trainer = make_trainer(folder, ddp_backend="gloo", max_grad_norm=0.01, max_steps=4, **options)

    def plant(state):
        if (rank, state.global_step) == (1, 3):
            break_backward(trainer.model.transformer.h[1].mlp)

    trainer.add_callback(on("on_step_begin", plant))
    gradwatch.transformers.attach(trainer)
    trainer.train()
    assert trainer.is_deepspeed_enabled if layout == "deepspeed" else trainer.is_fsdp_enabled
    return [entry["grad_norm"] for entry in trainer.state.log_history[:3]]


@pytest.mark.parametrize("layout", ["deepspeed", pytest.param("fsdp", marks=needs_fsdp2)])
def test_through_the_trainer(daemon, folder, layout):
    pytest.importorskip("transformers")
    if layout == "fsdp":
        pytest.importorskip("accelerate", "1.16")  # Older releases find that there is no GPU.
    norms, _ = run_ranks(in_trainer, 2, folder, layout)
    assert [row["grad_norm"] for row in daemon.steps()[:3]] == pytest.approx(norms, rel=1e-5)
    assert place(daemon.incidents("critical")[0]) == (4, 1, "backward", "transformer.h.1")


def in_lightning(rank, layout):
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT="1")
    if layout == "deepspeed":
        import_deepspeed()
    from test_lightning import Task, fit, lightning

    class Sharded(Task):
        def configure_model(self):
            if layout == "fsdp2":
                for module in (*self.net.blocks, self.net):
                    torch.distributed.fsdp.fully_shard(
                        module, mesh=self.device_mesh["data_parallel"]
                    )

        def on_after_backward(self):
            pass

    class Engines(lightning.strategies.DeepSpeedStrategy):
        root_device = torch.device("cpu", 0)

    class OnCpu(lightning.strategies.FSDPStrategy):
        def _setup_model(self, model):
            return torch.distributed.fsdp.FullyShardedDataParallel(
                model, device_id="cpu", **self.kwargs
            )

    lightning.strategies.deepspeed.CUDAAccelerator = lightning.accelerators.CPUAccelerator
    lightning.strategies.deepspeed._validate_device_index_selection = len
    strategy = {
        "deepspeed": lambda: Engines(
            stage=2,
            logging_batch_size_per_gpu=4,
            reduce_bucket_size=10_000,
            allgather_bucket_size=10_000,
        ),
        "fsdp": OnCpu,
        "fsdp2": lambda: lightning.strategies.ModelParallelStrategy(2, 1),
    }[layout]()
    callback = gradwatch.lightning.GradwatchCallback(log=False)
    options = {
        "strategy": strategy,
        "devices": 2,
        "gradient_clip_val": None,
        "use_distributed_sampler": False,
    }
    fit(Sharded(bad_step=1 if rank == 1 else None), callback, rank, batches=2, **options)


@pytest.mark.parametrize("layout", ["deepspeed", "fsdp", pytest.param("fsdp2", marks=needs_fsdp2)])
@pytest.mark.long
def test_through_lightning(daemon, layout):
    pytest.importorskip("lightning", None if layout == "deepspeed" else "2.5")  # For FSDP on CPUs.
    from test_lightning import Task

    run_ranks(in_lightning, 2, layout)
    whole = Task().net.double()
    sum(loss_of(whole, batch(0, rank)) / 2 for rank in (0, 1)).backward()
    assert daemon.steps()[0]["grad_norm"] == pytest.approx(
        total_norm(p.grad for p in whole.parameters()), rel=1e-5
    )
    assert place(daemon.incidents("critical")[0])[1:] == (1, "backward", "net.blocks.1")
