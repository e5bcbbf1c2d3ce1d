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

from gradwatch._adapter import AdaptedWatch, check_options, require, wrap
from gradwatch._core import Outcome
from gradwatch._model.pieces import Master, Piece, Sharing, whole
from gradwatch._model.tensors import Scale
from gradwatch._model.updates import Updates
from gradwatch._model.zero import Fragment, fragments_of
from gradwatch._releases import refuse_old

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
        options: Those of `Watch`. With `stop_on`, `engine.step` raises `SystemExit(93)`.
    """
    watch = _attach(engine, options | {"skip_overflow": skip_overflow})
    alive: Callable[[], Any] = weakref.ref(engine)
    uncommitted: list[Callable[[], None]] = []

    def save(
        original: Callable[..., Any], /, save_dir: Any, tag: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not watch._response.may_save():
            watch._exit_if_stopped()
        saved = original(save_dir, tag, *args, **kwargs)
        name = f"global_step{alive().global_steps}" if tag is None else str(tag)
        if _saves_in_background(alive()):
            uncommitted.append(watch._checkpoint_until_done(Path(save_dir, name)))
        else:
            watch.checkpoint(Path(save_dir, name))
        return saved

    def commit(original: Callable[[], None]) -> None:
        original()
        while uncommitted:
            uncommitted.pop()()

    def load(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        file, state = original(*args, **kwargs)
        if file:
            watch._note_loaded(Path(file).parent)
        return file, state

    watch._exit_after(engine, "step")
    watch._wrap(engine, "save_checkpoint", save)
    watch._wrap(engine, "load_checkpoint", load)
    if hasattr(engine, "_commit_decoupled_checkpoint"):
        watch._wrap(engine, "_commit_decoupled_checkpoint", commit)
    return watch


def _saves_in_background(engine: Any) -> bool:
    writer = engine.checkpoint_engine
    decoupled = hasattr(writer, "is_decoupled") and writer.is_decoupled()
    return bool(decoupled and writer.get_commit_info())


def _attach(engine: Any, options: dict[str, Any]) -> AdaptedWatch:
    """Without stopping and checkpoints, which a trainer around the engine sees to."""
    _check(engine)
    check_options(options, no_rerun_under="DeepSpeed")
    stage, optimizer, group = engine.zero_optimization_stage(), engine.optimizer, _group(engine)
    fragments = dict(fragments_of(optimizer, group.rank())) if _is_stage_1_or_2(optimizer) else {}
    updates = _Updates(optimizer, fragments, engine.fp16_enabled())
    find = functools.partial(_pieces, engine.module, optimizer, fragments, group)
    watch = AdaptedWatch(engine.module, updates=updates, find=find, **options)
    alive: Callable[[], Any] = weakref.ref(engine)
    offloads = bool(_offloads(engine))

    def backward(original: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        loss = original(*args, **kwargs)  # Divided by the number of micro-batches.
        if isinstance(loss, Tensor):
            watch.add_loss(loss)
        return loss

    def take_model_step(original: Callable[..., Any], *args: Any, **kwargs: Any) -> None:
        if offloads:  # The copies to the host may still be under way.
            deepspeed.accelerator.get_accelerator().synchronize()
        watch._end_step(alive().global_steps + 1)
        if watch._response.skips:
            _skip(optimizer, stage, lambda: original(*args, **kwargs))
        else:
            original(*args, **kwargs)
        updates.note_outcome(Outcome.applied if alive().was_step_applied() else Outcome.skipped)

    watch._wrap(engine, "backward", backward)
    watch._wrap(engine, "_take_model_step", take_model_step)
    watch._pause_in(engine, "save_checkpoint", "save_16bit_model", "load_checkpoint")
    return watch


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


def _skip(optimizer: Any, stage: int, take_model_step: Callable[[], None]) -> None:
    """Runs the engine's step, with its bookkeeping, around an optimizer that only cleans up."""

    def clean_up(step: Callable[[], None]) -> None:
        if _is_stage_1_or_2(optimizer):
            _skip_stage_1_or_2(optimizer, step)
        elif stage == 3:
            optimizer._pre_step()
            optimizer._partition_all_parameters()
            optimizer._overflow_clean_up(1.0)
        elif hasattr(optimizer, "clear_hp_grads"):
            optimizer.clear_hp_grads()
        optimizer.overflow = True

    undo = wrap(optimizer, "step", clean_up)
    try:
        take_model_step()
    finally:
        undo()
        optimizer.overflow = False


def _skip_stage_1_or_2(optimizer: Any, step: Callable[[], None]) -> None:
    """Its step cleans up after an overflow. Older releases read the flag, and newer ones check."""

    def overflows(*args: Any, **kwargs: Any) -> None:
        optimizer.overflow = True

    checks = getattr(optimizer, "check_grad_overflow", False)
    optimizer.overflow = optimizer.check_grad_overflow = True
    undo = wrap(optimizer, "check_overflow", overflows)
    try:
        step()
    finally:
        undo()
        optimizer.check_grad_overflow = checks


class _Updates(Updates):
    def __init__(self, optimizer: Any, fragments: dict[int, Fragment], fp16: bool) -> None:
        super().__init__([], None, guarded=fp16)
        self._optimizer = optimizer
        self._fragments = fragments
        self._fp16 = fp16

    def loss_scale(self) -> Scale:
        scale = float(getattr(self._optimizer, "loss_scale", None) or 1)
        return scale if self._fp16 or scale != 1 else None

    def groups(self) -> Sequence[dict[str, Any]]:
        return list(self._optimizer.param_groups)

    def state_of(self, parameter: Any) -> dict[str, Tensor]:
        if hasattr(parameter, "ds_id"):
            return {}  # Stage 3 keeps it flat, and may have to fetch it.
        state: dict[str, Any] | None
        if fragment := self._fragments.get(id(parameter)):
            state = fragment.state()
        elif hasattr(parameter, "_hp_mapping"):
            state = getattr(parameter._hp_mapping, "optim_fragment", None)
        else:
            state = self._optimizer.state.get(parameter)
        return self.floating(state or {})
