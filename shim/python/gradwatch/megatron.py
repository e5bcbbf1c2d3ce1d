"""gradwatch for Megatron-core, experimental: `gradwatch.megatron.attach(model, optimizer)`."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.optimizer import DistributedOptimizer
from torch import Tensor, nn

from gradwatch._core import Outcome
from gradwatch._log import warn
from gradwatch._rank.framework import Framework
from gradwatch._torch.model.names import Branch, join
from gradwatch._torch.model.pieces import Master, Piece, Sharing
from gradwatch._torch.model.tensors import Scale, unwrapped, why_opaque
from gradwatch._torch.model.updates import Updates
from gradwatch._torch.patches import Call
from gradwatch._torch.trainers.follower import AdaptedWatch, Follower
from gradwatch._torch.trainers.options import check_options, require
from gradwatch._torch.trainers.spec import Spec

__all__ = ["attach"]


def attach(
    model: nn.Module | Sequence[nn.Module],
    optimizer: Any,
    *,
    step: Callable[[], int] | None = None,
    **options: Any,
) -> AdaptedWatch:
    """Watches every later step of the optimizer. Collective.

    Returns the Watch; give its `add_loss` each micro-batch's part of the loss.

    Args:
        model: The model, or this rank's chunks of it, in Megatron's DistributedDataParallel.
        optimizer: What `get_megatron_optimizer` returned.
        step: Gives the current iteration. Without it, steps count from 0.
        options: The options of `Watch`, and `skip_overflow`. With `stop_on`, `optimizer.step`
            raises `SystemExit(93)`.
    """
    require(
        "megatron-core", optimizer, ("prepare_grads", "step_with_ready_grads", "get_loss_scale")
    )
    check_options(options, no_rerun_under="Megatron")
    if step is not None and not callable(step):
        raise TypeError(f"step must be a function that gives the iteration, not {step!r}")
    parts = getattr(optimizer, "chained_optimizers", [optimizer])
    chunks: list[Any] = [model] if isinstance(model, nn.Module) else list(model)
    for chunk in chunks:
        config = getattr(chunk, "ddp_config", None)
        if config is None:
            raise TypeError("model must be wrapped in Megatron's DistributedDataParallel")
        for present, layout in (
            (getattr(config, "use_megatron_fsdp", False), "Megatron FSDP"),
            (getattr(config, "num_distributed_optimizer_instances", 1) > 1, "optimizer instances"),
            # Its gradients are reduce-scattered, and only Adam's optimizer says who owns which.
            (
                config.use_distributed_optimizer
                and not all(isinstance(part, DistributedOptimizer) for part in parts),
                "a layer-wise optimizer, such as distributed Muon, on reduce-scattered gradients",
            ),
        ):
            if present:
                raise ValueError(f"gradwatch cannot measure Megatron with {layout}")
    modules = [_unwrapped(chunk) for chunk in chunks]
    distributed = any(chunk.ddp_config.use_distributed_optimizer for chunk in chunks)
    find = functools.partial(_pieces, modules, parts, distributed)
    graphed = {
        id(part)
        for module in modules
        for each in module.modules()
        if _is_graphed(each)
        for part in each.modules()
    }

    def may_hook(branch: Branch) -> bool:
        return id(branch.layers[-1]) not in graphed

    framework = Framework(
        _Updates(optimizer), find, rename=_global_name, may_hook=may_hook, batch_first=False
    )
    follower = Follower(modules, framework=framework, **options)
    if graphed:
        warn("Megatron's CUDA graphs allow no hooks, so its graphed layers' outputs are not read")

    def before_preparing(call: Call) -> None:
        follower.end_step(step() if step else None)  # Reduced, still scaled, and not clipped.
        follower.session.loop.outcome = Outcome.skipped

    def after_step(call: Call) -> None:
        follower.session.loop.outcome = Outcome.applied if call.result else Outcome.skipped

    def saved(module: object, call: Call) -> Any:
        folder = call.argument(1, "checkpoint_dir")
        if call.result is None:
            return folder
        return call.result.add_finalize_fn(follower.checkpoint_until_done(folder))

    # A chain of one optimizer may hand its whole step to that optimizer.
    outermost = parts[0] if len(parts) == 1 else optimizer
    follower.patch(
        outermost,
        "prepare_grads",
        before_preparing,
        lambda call: setattr(call, "result", call.result or follower.skips),
    )
    follower.patch(outermost, "step_with_ready_grads", after=after_step)
    Spec(steps=["step"]).apply(follower, optimizer)
    Spec(pauses=("save", "load"), saves={"save": saved}).apply(follower, dist_checkpointing)
    return follower.watch


def _is_graphed(module: Any) -> bool:
    """Whether a CUDA graph takes the module: Megatron's own, or later TransformerEngine's."""
    by_engine = (
        getattr(getattr(module, "config", None), "cuda_graph_impl", None) == "transformer_engine"
    )
    return hasattr(module, "cudagraph_manager") or (by_engine and hasattr(module, "cuda_graphs"))


def _unwrapped(chunk: Any) -> nn.Module:
    while type(chunk).__name__ in ("DistributedDataParallel", "Float16Module"):
        chunk = chunk.module
    module: nn.Module = chunk
    return module


def _global_name(chunk: nn.Module, name: str) -> str:
    """A module's name in the whole model. Each stage numbers its layers and experts from 0."""
    parts, parent, parent_key = [], chunk, ""
    for key in name.split("."):
        module = dict(parent.named_children()).get(key)
        if module is None:
            return name
        number = getattr(module, "layer_number", None)
        if parent_key == "layers" and key.isdigit() and isinstance(number, int):
            parts.append(str(number - 1))
        elif parent_key == "local_experts" and key.isdigit():
            before = parallel_state.get_expert_model_parallel_rank() * len(list(parent.children()))
            parts.append(str(before + int(key)))
        else:
            parts.append(key)
        parent, parent_key = module, key
    return ".".join(parts)


def _pieces(chunks: list[nn.Module], optimizers: list[Any], distributed: bool) -> list[Piece]:
    ranges = {
        id(parameter): optimizer._get_model_param_range_map(parameter)["param"]
        for optimizer in optimizers
        for parameter in getattr(optimizer, "model_param_gbuf_map", ())
    }
    pieces = []
    for chunk in chunks:
        for local_name, parameter in chunk.named_parameters():
            if not parameter.requires_grad or _is_counted_elsewhere(parameter):
                continue
            owned = slice(None)
            if distributed:
                span = ranges.get(id(parameter))
                owned = slice(span.start, span.end) if span else slice(0)
            module, _, key = local_name.rpartition(".")
            name = join(_global_name(chunk, module), key)
            value = functools.partial(_part, parameter, "data", owned)
            grad = functools.partial(_part, parameter, "main_grad", owned)
            sharing = _sharing(parameter, distributed)
            master = functools.partial(_master, parameter, optimizers, distributed)
            pieces.append(Piece(name, parameter, value, grad, sharing, master=master))
    return pieces


def _master(parameter: Tensor, optimizers: list[Any], distributed: bool) -> Master | None:
    if not distributed:
        master = getattr(parameter, "main_param", parameter)
        return None if master is None else (master, None)
    for each in optimizers:
        if (place := getattr(each, "model_param_group_index_map", {}).get(parameter)) is not None:
            return each.optimizer.param_groups[place[0]]["params"][place[1]], None
    return None


def _is_expert(parameter: Tensor) -> bool:
    return not getattr(parameter, "allreduce", True)


def _is_split(parameter: Tensor) -> bool:
    return bool(getattr(parameter, "tensor_model_parallel", False))


def _is_counted_elsewhere(parameter: Tensor) -> bool:
    """By Megatron's own rule: a tied embedding's second copy, and an expert's duplicates."""
    if getattr(parameter, "shared", False):
        return True
    unsplit = _is_expert(parameter) and not _is_split(parameter)
    return unsplit and bool(parallel_state.get_expert_tensor_parallel_rank())


def _sharing(parameter: Tensor, distributed: bool) -> Sharing:
    """Under the distributed optimizer, only tensor-parallel peers hold the same slice."""
    on_peers = (
        not (_is_expert(parameter) or _is_split(parameter))
        and parallel_state.get_tensor_model_parallel_world_size() > 1
    )
    if distributed:
        group = parallel_state.get_tensor_model_parallel_group() if on_peers else None
    elif on_peers:
        group = parallel_state.get_tensor_and_data_parallel_group(with_context_parallel=True)
    elif _is_expert(parameter):
        group = parallel_state.get_expert_data_parallel_group()
    else:
        group = parallel_state.get_data_parallel_group(with_context_parallel=True)
    copies = () if group is None else Sharing.over(group).copies
    return Sharing(copies, dist.get_world_size(), data_parallel=not on_peers, scattered=True)


def _part(parameter: Tensor, attribute: str, owned: slice) -> Tensor:
    # Any operation on a quantized weight, even `.data` or a view, may dequantize all of it.
    values = unwrapped(parameter if attribute == "data" else getattr(parameter, attribute))
    return values if why_opaque(values) else values.detach().view(-1)[owned]


class _Updates(Updates):
    def __init__(self, optimizer: Any) -> None:
        self._scaled = bool(optimizer.config.fp16 or optimizer.config.loss_scale)
        super().__init__([], None, guarded=self._scaled)
        self._optimizer = optimizer

    def loss_scale(self) -> Scale:
        return self._optimizer.get_loss_scale() if self._scaled else None

    def groups(self) -> Sequence[dict[str, Any]]:
        return list(self._optimizer.param_groups)
