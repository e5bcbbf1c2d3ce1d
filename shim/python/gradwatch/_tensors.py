"""Finding tensors in nested values, and the plain memory behind unusual ones."""

import dataclasses
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

_NATIVE = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)
_MAX_DIMS = 8  # TensorView's.
_MAX_DEPTH = 6


def leaves(value: object, path: str = "", depth: int = 0) -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in tuples, lists, mappings and dataclasses, with their paths."""
    if isinstance(value, Tensor):
        if value.is_floating_point() or value.is_complex():
            yield path, value
    elif depth == _MAX_DEPTH:
        return
    elif isinstance(value, (tuple, list)):
        for index, item in enumerate(value):
            yield from leaves(item, f"{path}[{index}]", depth + 1)
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from leaves(item, f"{path}[{key}]", depth + 1)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        for field in dataclasses.fields(value):
            yield from leaves(getattr(value, field.name, None), f"{path}[{field.name}]", depth + 1)


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor; any other tensor as it is."""
    tensor = getattr(tensor, "_local_tensor", tensor)
    wait = getattr(tensor, "trigger_wait", None)  # The result of a collective still in flight.
    return tensor if wait is None else wait()


def stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    """A dense, real tensor of the stored values, and the number of zeros that are not stored."""
    tensor = local(tensor).detach()
    unstored = 0
    if tensor.is_nested:
        tensor = tensor.contiguous().values()
    elif tensor.is_mkldnn:
        tensor = tensor.to_dense()
    elif tensor.layout != torch.strided:
        values = (tensor.coalesce() if tensor.is_sparse else tensor).values()
        tensor, unstored = values, tensor.numel() - values.numel()
    if tensor.is_complex():
        tensor, unstored = torch.view_as_real(tensor.resolve_conj()), 2 * unstored
    return tensor.resolve_neg(), unstored


def plain(tensor: Tensor, device: int, may_copy: bool) -> tuple[Tensor, int] | None:
    """`stored_values` in a form that the kernels of `device` (-1 for the CPU) can read, if any."""
    if not (tensor.is_floating_point() or tensor.is_complex()) or tensor.is_meta:
        return None
    target = torch.device("cpu") if device < 0 else torch.device("cuda", device)
    if tensor.device != target and not may_copy:
        return None
    tensor, unstored = stored_values(tensor)
    if type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__:
        return None  # A fake or a wrapper: its memory is not its values.
    tensor = tensor.as_subclass(Tensor)
    if tensor.dtype not in _NATIVE:
        tensor = tensor.float()
    if tensor.dim() > _MAX_DIMS:
        tensor = tensor.contiguous()
    return tensor.to(target), unstored


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]
