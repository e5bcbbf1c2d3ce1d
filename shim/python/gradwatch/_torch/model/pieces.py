"""This rank's pieces of the model's parameters, as PyTorch's own wrappers describe them."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from gradwatch._torch import private
from gradwatch._torch.model.names import Branch, join, names_by_id
from gradwatch._torch.model.tensors import local, parameters_of

# The tensor that an optimizer updates, and a piece's run of its elements if that is not all.
Master = tuple[Tensor, slice | None]


@dataclasses.dataclass(frozen=True)
class Sharing:
    """How a piece is shared, as far as its framework knows.

    The framework speaks for `scope` ranks. Among them, `copies` hold this very piece, and `shard`
    tells it from the others' pieces. Copies beyond the scope are found by comparing.
    """

    copies: tuple[int, ...] = ()
    scope: int = 1
    shard: object = None
    data_parallel: bool = False
    scattered: bool = False  # The shards, in rank order, are not the tensor in row-major order.

    @staticmethod
    def over(group: Any, *, data_parallel: bool = True) -> "Sharing":
        """Copied on every rank of a process group."""
        ranks = tuple(dist.get_process_group_ranks(group))
        return Sharing(ranks, len(ranks), data_parallel=data_parallel)


@dataclasses.dataclass
class Piece:
    name: str
    parameter: Tensor  # The object that the optimizer and autograd know.
    value: Callable[[], Tensor | None]
    grad: Callable[[], Tensor | None]
    sharing: Sharing = Sharing()
    # Whether `parameter.grad` is this rank's own gradient right after it is accumulated.
    shows_own_grad: bool = False
    ddp: Any = None
    # Where a framework optimizes something other than `parameter`: see `optimized`.
    master: Callable[[], Master | None] | None = None
    is_lent: bool = False  # Another job of this process trains the piece, and has its gradient.

    def is_trained(self) -> bool:
        return self.parameter.requires_grad and not self.is_lent

    def lent(self) -> "Piece":
        return dataclasses.replace(self, grad=type(None), shows_own_grad=False, is_lent=True)

    def optimized(self) -> Master | None:
        """The tensor that the optimizer updates. None if it is not known, or is on other ranks."""
        return (self.parameter, None) if self.master is None else self.master()


def whole(name: str, parameter: Tensor, sharing: Sharing = Sharing(), ddp: Any = None) -> Piece:
    grad = functools.partial(getattr, parameter, "grad")
    return Piece(name, parameter, itertools.repeat(parameter).__next__, grad, sharing, True, ddp)


def _dtensor_grad(parameter: Any) -> Tensor | None:
    grad = parameter.grad
    if grad is None:
        return None
    if grad.placements != parameter.placements:
        # Sequence parallelism leaves partial sums, which are nobody's gradient until reduced.
        grad = grad.detach().redistribute(placements=parameter.placements)
    return local(grad)


def _dtensor_piece(name: str, parameter: Any, ddp: Any) -> Piece:
    mesh, placements = parameter.device_mesh, parameter.placements
    coordinate = mesh.get_coordinate()
    if coordinate is None:
        return Piece(name, parameter, lambda: None, lambda: None)
    if any(placement.is_partial() for placement in placements):
        raise ValueError(f"model: the parameter {name} is Partial, so no rank has its value")
    index = tuple(
        slice(None) if placement.is_replicate() else position
        for placement, position in zip(placements, coordinate, strict=True)
    )
    shards = [placement for placement in placements if not placement.is_replicate()]
    ranks = mesh.mesh.flatten().tolist()
    dim_names = mesh.mesh_dim_names or ("",) * mesh.ndim
    sharing = Sharing(
        copies=tuple(mesh.mesh[index].flatten().tolist()),
        scope=len(ranks),
        shard=tuple(position for position in index if isinstance(position, int)),
        data_parallel=all(
            any(word in dim_name.lower() for word in ("dp", "data", "replicate"))
            for dim_name, placement in zip(dim_names, placements, strict=True)
            if placement.is_replicate()
        ),
        scattered=ranks != sorted(ranks)
        or any(type(shard).__name__ != "Shard" or shard.dim != 0 for shard in shards),
    )
    grad = functools.partial(_dtensor_grad, parameter)
    return Piece(name, parameter, functools.partial(local, parameter), grad, sharing, ddp=ddp)


def _fsdp1_sharing(fsdp: Any) -> Sharing:
    if not private.fsdp1_handle(fsdp).uses_sharded_strategy:
        return Sharing.over(fsdp.process_group)
    replicas = getattr(fsdp, private.FSDP1_REPLICAS, None)
    sharing = Sharing.over(replicas) if replicas else Sharing(data_parallel=True)
    return dataclasses.replace(
        sharing, scope=sharing.scope * fsdp.process_group.size(), shard=fsdp.process_group.rank()
    )


def _fsdp1_pieces(fsdp: Any, names: dict[int, str]) -> Iterator[Piece]:
    """Each original parameter's part of the flat shard, which may be empty."""
    flat = private.fsdp1_handle(fsdp).flat_param
    sharing = _fsdp1_sharing(fsdp)
    infos, shards, extensions, originals = private.flat_layout(flat)
    if any(extension is not None for extension in extensions):
        raise ValueError("model: FSDP1 over tensor parallelism is not supported; use fully_shard")
    for index, (info, shard) in enumerate(zip(infos, shards, strict=True)):
        name = join(names[id(info.module)], info.param_name)
        if private.fsdp1_keeps_parameters(fsdp):
            piece = whole(name, originals[index], sharing)
            piece.shows_own_grad = False
        else:
            start = shard.offset_in_shard if shard.in_shard else 0
            part = slice(start, start + shard.numel_in_shard if shard.in_shard else 0)
            piece = Piece(
                name,
                flat,
                functools.partial(_part_of, flat, "data", part),
                functools.partial(_part_of, flat, "grad", part),
                sharing,
                master=functools.partial(_run_of, flat, part),
            )
        if not shard.in_shard:
            # Nothing to report, which is not the same as a gradient that went missing.
            empty = torch.empty(0, dtype=flat.dtype, device=flat.device)
            piece.grad = piece.value = empty.detach
        yield piece


def _run_of(flat: Tensor, part: slice) -> Master:
    return flat, part


def _part_of(flat: Tensor, attribute: str, part: slice) -> Tensor | None:
    tensor: Tensor | None = getattr(flat, attribute)
    return None if tensor is None else tensor[part]


def _is_fsdp1(module: nn.Module) -> bool:
    return (
        private.FSDP1_WRAPPED in dict(module.named_children())
        and private.fsdp1_handle(module) is not None
    )


def _pieces_under(
    branch: Branch, ddp: Any, names: dict[int, str], seen: set[int]
) -> Iterator[Piece]:
    for layer in branch.layers:
        if isinstance(layer, nn.parallel.DistributedDataParallel):
            ddp = layer
        elif _is_fsdp1(layer):
            for piece in _fsdp1_pieces(layer, names):
                seen.add(id(piece.parameter))
                yield piece
        elif hasattr(layer, private.FSDP2_STATE):
            # After a forward with no backward, FSDP2 may still show the gathered parameters.
            layer.reshard()  # type: ignore[operator]
    for key, parameter in nn.Module.named_parameters(branch.layers[-1], recurse=False):
        if id(parameter) in seen or key == private.FLAT_PARAMETER:
            continue
        seen.add(id(parameter))
        name = join(branch.name, key.rpartition("/")[2] if branch.has_paths else key)
        if hasattr(parameter, "placements"):
            yield _dtensor_piece(name, parameter, ddp)
        elif hasattr(parameter, "ds_id") or hasattr(parameter, "_hp_mapping"):
            raise ValueError("model: under DeepSpeed ZeRO, use gradwatch.deepspeed.attach(engine)")
        elif hasattr(parameter, "main_grad"):
            raise ValueError(
                "model: under Megatron, use gradwatch.megatron.attach(model, optimizer)"
            )
        elif nn.parameter.is_lazy(parameter) or not (
            parameter.is_floating_point() or parameter.is_complex()
        ):
            continue
        elif ddp is not None and not _ignored_by(ddp, name, parameter):
            yield whole(name, parameter, Sharing.over(ddp.process_group), ddp)
        else:
            yield whole(name, parameter)
    for child in branch.children:
        yield from _pieces_under(child, ddp, names, seen)


def _ignored_by(ddp: Any, name: str, parameter: Tensor) -> bool:
    return name in ddp.parameters_to_ignore or getattr(parameter, private.DDP_IGNORED, False)


def find_pieces(
    roots: Sequence[Branch], optimizers: Sequence[torch.optim.Optimizer]
) -> list[Piece]:
    """In the model's order. A tied parameter appears once, under its first name."""
    names = names_by_id(roots)
    seen: set[int] = set()
    pieces = [piece for root in roots for piece in _pieces_under(root, None, names, seen)]

    for number, optimizer in enumerate(optimizers):
        owned = parameters_of(optimizer)
        # An optimizer with none of the model's parameters has master copies, which would count
        # twice.
        if any(id(parameter) in seen for parameter in owned):
            for index, parameter in enumerate(owned):
                if id(parameter) not in seen and not nn.parameter.is_lazy(parameter):
                    seen.add(id(parameter))
                    name = f"optimizer{number or ''}.params.{index}"
                    is_dtensor = hasattr(parameter, "placements")
                    pieces.append(
                        _dtensor_piece(name, parameter, None)
                        if is_dtensor
                        else whole(name, parameter)
                    )
    return pieces
