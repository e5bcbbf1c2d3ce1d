"""DeepSpeed, on the CPU."""

import importlib
import os

import torch

from harness.models import Model


def import_deepspeed():
    os.environ["DS_ACCELERATOR"] = "cpu"
    import deepspeed

    # It would spend a minute compiling an optional extension.
    importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None
    if deepspeed.__version__.startswith("0.18."):  # Gloo cannot gather into what it would make.
        owner = deepspeed.runtime.zero.stage_1_and_2.DeepSpeedZeroOptimizer
        owner.flatten_dense_tensors_aligned = torch.no_grad()(owner.flatten_dense_tensors_aligned)
    return deepspeed


def make_engine(stage, precision="fp32", **zero):
    deepspeed = import_deepspeed()
    model = Model()
    config = {
        "train_micro_batch_size_per_gpu": 4,
        "gradient_accumulation_steps": 2,
        "gradient_clipping": 0.01,
        "zero_optimization": {"stage": stage, "reduce_bucket_size": 10_000, **zero},
        "bf16": {"enabled": precision.startswith("bf16")},
        "zero_force_ds_cpu_optimizer": False,
    }
    if precision == "bf16-fp32-sums":
        config["data_types"] = {"grad_accum_dtype": "fp32"}
    if precision == "fp16-autocast":
        deepspeed.accelerator.get_accelerator().is_fp16_supported = lambda: True
        config["torch_autocast"] = {"enabled": True, "dtype": "float16"}
    matrices = [each for each in model.parameters() if each.ndim == 2]
    others = [each for each in model.parameters() if each.ndim != 2]
    optimizer = torch.optim.AdamW([{"params": matrices}, {"params": others}])
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]
