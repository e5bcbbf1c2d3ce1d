"""gradwatch for DeepSpeed, ZeRO stages 0 to 3: `gradwatch.deepspeed.attach(engine)`."""

import functools
import itertools
import weakref
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import deepspeed
import torch.distributed as dist
from torch import Tensor

from gradwatch._core import Outcome
from gradwatch._rank.framework import Framework
from gradwatch._releases import refuse_old
from gradwatch._torch import private
from gradwatch._torch.model.pieces import Master, Piece, Sharing, whole
from gradwatch._torch.model.tensors import Scale
from gradwatch._torch.model.updates import Updates
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.follower import AdaptedWatch, Follower
from gradwatch._torch.trainers.options import check_options, require
from gradwatch._torch.trainers.spec import Spec
from gradwatch._torch.trainers.zero import Fragment, fragments_of

__all__ = ["attach"]

refuse_old("deepspeed", deepspeed.__version__)

_STAGE_3_GRADIENTS = "_DeepSpeedZeroOptimizer_Stage3__param_id_to_grad_partition"
_STAGE_1_AND_2 = (
    "averaged_gradients",
    "check_overflow",
    "partition_size",
    "round_robin_bit16_groups",
    "single_partition_of_fp32_groups",
)


def attach(
    engine: deepspeed.DeepSpeedEngine, *, skip_overflow: bool = False, **options: Any
) -> AdaptedWatch:
    """Watches every later step of the engine. Collective. Returns the Watch.

    Args:
        engine: What `deepspeed.initialize` returned.
        skip_overflow: Skip a step with a non-finite gradient, also where DeepSpeed does not check.
        options: The options of `Watch`. With `stop_on`, `engine.step` raises `SystemExit(93)`.
    """
    follower = follow(engine, options | {"skip_overflow": skip_overflow})
    follow_checkpoints(follower, engine)
    return follower.watch


def follow_checkpoints(follower: Follower, engine: Any) -> None:
    """Follows saves and loads, and stops the job. A trainer around the engine does both itself."""
    uncommitted: list[Callable[[], None]] = []

    def saved(engine: Any, call: Call) -> Path | None:
        tag, writer = call.argument(1, "tag"), engine.checkpoint_engine
        path = Path(
            call.argument(0, "save_dir"),
            f"global_step{engine.global_steps}" if tag is None else str(tag),
        )
        if not (
            hasattr(writer, "is_decoupled") and writer.is_decoupled() and writer.get_commit_info()
        ):
            return path
        uncommitted.append(follower.checkpoint_until_done(path))
        return None

    def after_commit(call: Call) -> None:
        while uncommitted:
            uncommitted.pop()()

    loads = {"load_checkpoint": lambda engine, call: call.result[0] and Path(call.result[0]).parent}
    Spec(steps=["step"], saves={"save_checkpoint": saved}, loads=loads).apply(follower, engine)
    if hasattr(engine, "_commit_decoupled_checkpoint"):
        follower.patch(engine, "_commit_decoupled_checkpoint", after=after_commit)


def follow(
    engine: Any, options: dict[str, Any], end_step: Callable[[int], object] | None = None
) -> Follower:
    """A trainer around the engine may give its own `end_step`, which calls the Follower's."""
    _check(engine)
    check_options(options, no_rerun_under="DeepSpeed")
    stage, optimizer, group = engine.zero_optimization_stage(), engine.optimizer, _group(engine)
    fragments = dict(fragments_of(optimizer, group.rank())) if _is_stage_1_or_2(optimizer) else {}
    find = functools.partial(_pieces, engine.module, optimizer, fragments, group)
    updates = _Updates(optimizer, fragments, engine.fp16_enabled())
    follower = Follower(engine.module, framework=Framework(updates, find), **options)
    proxy, offloads, loop = weakref.proxy(engine), bool(_offloads(engine)), follower.session.loop

    def after_backward(call: Call) -> None:
        if isinstance(call.result, Tensor):  # Divided by the number of micro-batches.
            follower.watch.add_loss(call.result)

    def before_step(call: Call) -> None:
        if offloads:  # The copies to the host may still be under way.
            deepspeed.accelerator.get_accelerator().synchronize()
        (end_step or follower.end_step)(proxy.global_steps + 1)
        if follower.skips:
            _skip(optimizer, stage, call, Patches(follower.session.patches.fail))

    def after_step(call: Call) -> None:
        applied = (
            Outcome.applied if updates.autocast_scaler is None else Outcome.applied_unless_overflow
        )
        loop.outcome = applied if proxy.was_step_applied() else Outcome.skipped

    follower.patch(engine, "backward", after=after_backward)
    follower.patch(engine, "_take_model_step", before_step, after_step)
    Spec(pauses=("save_checkpoint", "save_16bit_model", "load_checkpoint")).apply(follower, engine)
    return follower


def _check(engine: Any) -> None:
    if not isinstance(engine, deepspeed.DeepSpeedEngine):
        raise TypeError(f"engine must be a DeepSpeedEngine, not {type(engine).__name__}")
    require(
        "deepspeed", engine, ("_take_model_step", "was_step_applied", "seq_data_parallel_group")
    )
    parameters = [parameter for parameter in engine.module.parameters() if parameter.requires_grad]
    for present, layout in (
        (engine.pipeline_parallelism, "pipeline parallelism"),
        (_group(engine).size() != dist.get_world_size(), "model parallelism"),
        (engine.has_moe_layers, "experts"),
        (any(each.device == "nvme" for each in _offloads(engine)), "offloading to NVMe"),
        (getattr(engine.optimizer, "zenflow", False), "ZenFlow"),
        (getattr(engine, "torch_autocast_z0_gradscaler", None), "fp16 autocast without ZeRO"),
        (any(getattr(parameter, "use_muon", False) for parameter in parameters), "Muon"),
        (type(engine.optimizer).__name__ == "MiCS_Optimizer", "MiCS"),
    ):
        if present:
            raise ValueError(f"gradwatch cannot measure DeepSpeed with {layout}")
    if engine.zero_optimization_stage() == 3:
        require("deepspeed", engine.optimizer, (_STAGE_3_GRADIENTS, "_overflow_clean_up"))
    elif _is_stage_1_or_2(engine.optimizer):
        require("deepspeed", engine.optimizer, _STAGE_1_AND_2)


def _offloads(engine: Any) -> list[Any]:
    configs = engine.zero_offload_optimizer(), engine.zero_offload_param()
    return [each for each in configs if each is not None and each.device != "none"]


def _is_stage_1_or_2(optimizer: Any) -> bool:
    """Stage 1 may instead use the bf16 optimizer."""
    return any(each.__name__ == "DeepSpeedZeroOptimizer" for each in type(optimizer).__mro__)


def _group(engine: Any) -> Any:
    return engine.seq_data_parallel_group or dist.group.WORLD


def _pieces(module: Any, optimizer: Any, fragments: dict[int, Fragment], group: Any) -> list[Piece]:
    shard = Sharing(scope=group.size(), shard=group.rank())
    sums = _bf16_gradients(optimizer)
    masters = dict(_masters(optimizer, group.rank()))
    masters |= {key: fragment.master() for key, fragment in fragments.items()}
    pieces = []
    for name, parameter in module.named_parameters():
        if hasattr(parameter, "ds_id"):
            value = functools.partial(_stage_3_part, parameter, group.rank(), None)
            grad = functools.partial(_stage_3_part, parameter, group.rank(), optimizer)
            pieces.append(Piece(name, parameter, value, grad, shard))
        elif fragment := fragments.get(id(parameter)):
            pieces.append(Piece(name, parameter, fragment.value, fragment.grad, shard))
        elif id(parameter) in sums:
            value = functools.partial(_bf16_part, parameter, parameter)
            grad = functools.partial(_bf16_part, parameter, sums[id(parameter)])
            pieces.append(Piece(name, parameter, value, grad, shard))
        elif parameter.is_floating_point():
            pieces.append(whole(name, parameter, Sharing.over(group)))
    for piece in pieces:
        if id(piece.parameter) in masters:
            piece.master = functools.partial(masters.get, id(piece.parameter))
    return pieces


def _masters(optimizer: Any, rank: int) -> Iterator[tuple[int, Master | None]]:
    """By the parameter's id, for stage 3 and for the 16-bit optimizers that are not ZeRO's."""
    if hasattr(optimizer, "fp32_partitioned_groups_flat"):
        for flat, group in zip(
            optimizer.fp32_partitioned_groups_flat, optimizer.fp16_groups, strict=True
        ):
            starts = itertools.accumulate((each.ds_tensor.ds_numel for each in group), initial=0)
            for each, start in zip(group, starts, strict=False):
                yield id(each), (flat, slice(start, start + _stage_3_length(each, rank)))
    elif hasattr(optimizer, "bf16_groups"):
        for flat, group in zip(
            optimizer.fp32_groups_flat_partition, optimizer.bf16_groups, strict=True
        ):
            for each in group:
                run = each._hp_mapping and each._hp_mapping.hp_fragment_address
                yield id(each), run and (flat, slice(run.start, run.start + run.numel))
    elif hasattr(optimizer, "fp32_groups_flat"):
        for flat, group in zip(optimizer.fp32_groups_flat, optimizer.fp16_groups, strict=True):
            starts = itertools.accumulate((each.numel() for each in group), initial=0)
            for each, start in zip(group, starts, strict=False):
                yield id(each), (flat, slice(start, start + each.numel()))
    elif hasattr(optimizer, "fp32_groups"):
        for copies, group in zip(optimizer.fp32_groups, optimizer.fp16_groups, strict=True):
            yield from ((id(each), (copy, None)) for each, copy in zip(group, copies, strict=True))


def _stage_3_length(parameter: Any, rank: int) -> int:
    length: int = parameter.ds_tensor.ds_numel
    return max(0, min(length, int(parameter.ds_numel) - rank * length))


def _stage_3_part(parameter: Any, rank: int, optimizer: Any) -> Tensor | None:
    """This rank's slice of the parameter or, given the optimizer, of its gradient; not padded."""
    if optimizer is None:
        part = parameter.ds_tensor
    else:
        part = getattr(optimizer, _STAGE_3_GRADIENTS).get(parameter.ds_id)
    return None if part is None else part[: _stage_3_length(parameter, rank)]


def _bf16_gradients(optimizer: Any) -> dict[int, Tensor]:
    """By the parameter's id. In some releases, `get_lp_grad_fragment` gives another parameter's."""
    if not hasattr(optimizer, "bf16_groups"):
        return {}
    groups = zip(optimizer.bf16_groups, optimizer.fp32_groups_gradients, strict=True)
    return {id(each): grad for group in groups for each, grad in zip(*group, strict=True)}


def _bf16_part(parameter: Any, of: Tensor) -> Tensor | None:
    """The bf16 optimizer gives each rank a run of the flattened parameters."""
    values = of.detach().flatten()
    if parameter._hp_mapping is None:
        return values[:0]
    address = parameter._hp_mapping.lp_fragment_address
    return values[address.start : address.start + address.numel]


def _skip(optimizer: Any, stage: int, step: Call, patches: Patches) -> None:
    """The engine's step runs, with its bookkeeping, around an optimizer that only cleans up."""

    def overflow(call: Call) -> None:
        optimizer.overflow = call.skipped = True

    def clean_up(call: Call) -> None:
        if stage == 3:
            optimizer._pre_step()
            optimizer._partition_all_parameters()
            optimizer._overflow_clean_up(1.0)
        elif hasattr(optimizer, "clear_hp_grads"):
            optimizer.clear_hp_grads()
        overflow(call)

    step.contexts.callback(patches.close)
    patches.on_close(functools.partial(setattr, optimizer, "overflow", False))
    if _is_stage_1_or_2(optimizer):
        # This optimizer's step cleans up after an overflow. Older releases read the flag, and newer
        # ones check.
        patches.patch(optimizer, "check_overflow", overflow)
        checks = getattr(optimizer, "check_grad_overflow", False)
        patches.on_close(functools.partial(setattr, optimizer, "check_grad_overflow", checks))
        optimizer.overflow = optimizer.check_grad_overflow = True
    else:
        patches.patch(optimizer, "step", clean_up)


class _Updates(Updates):
    def __init__(self, optimizer: Any, fragments: dict[int, Fragment], fp16: bool) -> None:
        self.autocast_scaler = getattr(optimizer, "torch_autocast_gradscaler", None)
        super().__init__([], None, guarded=fp16 or self.autocast_scaler is not None)
        self._optimizer = optimizer
        self._fragments = fragments
        self._fp16 = fp16

    def loss_scale(self) -> Scale:
        if self.autocast_scaler is not None:
            scale: Scale = private.loss_scale(self.autocast_scaler)
            return scale
        scale = float(getattr(self._optimizer, "loss_scale", None) or 1)
        return scale if self._fp16 or scale != 1 else None

    def groups(self) -> Sequence[dict[str, Any]]:
        return list(self._optimizer.param_groups)

    def state_of(self, parameter: Any) -> dict[str, Tensor]:
        if hasattr(parameter, "ds_id"):
            return {}  # Stage 3 keeps the state flat, and may have to fetch it.
        state: dict[str, Any] | None
        if fragment := self._fragments.get(id(parameter)):
            state = fragment.state()
        elif hasattr(parameter, "_hp_mapping"):
            state = getattr(parameter._hp_mapping, "optim_fragment", None)
        else:
            state = self._optimizer.state.get(parameter)
        return self.floating(state or {})
