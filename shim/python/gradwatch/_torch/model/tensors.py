"""Finding tensors in nested values, and the plain memory behind unusual ones."""

import contextlib
import dataclasses
import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from gradwatch._torch import private

Scale = Tensor | float | None  # A loss scale, or none.

_NATIVE = (
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
)
_FLOAT8 = "torch.float8_"  # The other 8-bit types are read through a float32 copy.
_MAX_DIMS = 8  # The same as TensorView::kMaxDims.
_MAX_DEPTH = 6

gradient_of = operator.attrgetter("grad")
_params_of = operator.itemgetter("params")


def items_of(value: object) -> Iterable[tuple[object, object]]:
    """What a tuple, a list, a mapping or a dataclass holds."""
    if value is None:  # The compiler of PyTorch 2.11 cannot ask whether None is a dataclass.
        return ()
    if isinstance(value, (tuple, list)):
        return enumerate(value)
    if isinstance(value, Mapping):
        return value.items()
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return [(each.name, getattr(value, each.name, None)) for each in dataclasses.fields(value)]
    return ()


def leaves(
    value: object, path: str = "", depth: int = 0, *, any_type: bool = False
) -> Iterator[tuple[str, Tensor]]:
    """The floating-point tensors in a nested value, or those of `any_type`, with their paths."""
    if not isinstance(value, Tensor):
        for key, item in items_of(value) if depth < _MAX_DEPTH else ():
            yield from leaves(item, f"{path}[{key}]", depth + 1, any_type=any_type)
    elif any_type or value.is_floating_point() or value.is_complex():
        yield path, value


def nodes_of(value: object, most_nodes: int | None = None) -> list[Any]:
    """Autograd's graph behind a nested value, the nearest nodes first."""
    nodes: list[Any] = [each.grad_fn for _, each in leaves(value) if each.grad_fn is not None]
    seen = set(nodes)
    for node in itertools.islice(nodes, most_nodes):
        for following, _ in node.next_functions:
            if following is not None and following not in seen:
                seen.add(following)
                nodes.append(following)
    return nodes


def made_from(value: object, most_nodes: int | None = None) -> list[Tensor]:
    """What a backward pass from a nested value would give gradients to, the furthest first."""
    nodes = nodes_of(value, most_nodes)
    return [node.variable for node in reversed(nodes) if type(node).__name__ == "AccumulateGrad"]


def local(tensor: Tensor) -> Tensor:
    """This rank's part of a DTensor; any other tensor as it is."""
    tensor = getattr(tensor, private.LOCAL_TENSOR, tensor)
    wait = getattr(tensor, "trigger_wait", None)  # The result of a collective still in flight.
    return tensor if wait is None else wait()


def _is_wrapper(tensor: Tensor) -> bool:
    """Whether it is a subclass whose own memory, if it has any, is not its values."""
    return type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__ and not tensor.is_nested


def unwrapped(tensor: Tensor) -> Tensor:
    """This rank's part, out of every wrapper that holds just one tensor of its shape and type.

    It runs no operation on a wrapper, since that could dequantize it.
    """
    while private.is_batched(tensor) or private.tracks_gradient(tensor):
        tensor = private.unwrap_transform(tensor)
    tensor = local(tensor)
    while _is_wrapper(tensor) and hasattr(tensor, "__tensor_flatten__"):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        form = tensor.shape, tensor.dtype
        alike = [t for t in inner if isinstance(t, Tensor) and (t.shape, t.dtype) == form]
        if len(alike) != 1:
            break
        tensor = local(alike[0])
    return tensor


def why_opaque(tensor: Tensor) -> str | None:
    """Why only PyTorch's own operations, if any, can get at the tensor's values."""
    tensor = unwrapped(tensor)
    if _is_wrapper(tensor):
        return f"its class, {type(tensor).__name__}, does not store plain values"
    if private.is_legacy_batched(tensor):
        return "it belongs to a batched backward pass"
    if tensor.is_complex() or tensor.dtype in _NATIVE or str(tensor.dtype).startswith(_FLOAT8):
        return None
    return f"its type is {tensor.dtype}"


def lies_ready(tensor: Tensor) -> bool:
    """Whether the kernels can read it with no copy made."""
    tensor = unwrapped(tensor)
    known = tensor.dtype in _NATIVE or tensor.is_complex()
    return known and tensor.layout == torch.strided and not _is_wrapper(tensor)


def stored_values(tensor: Tensor) -> tuple[Tensor, int]:
    """A dense, real tensor of the stored values, and the number of zeros that are not stored."""
    tensor = unwrapped(tensor).detach()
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


def plain(tensor: Tensor) -> tuple[Tensor, int] | None:
    """`stored_values` in a form that the kernels can read, if there is one."""
    try:
        # Under a transform such as vmap, any operation would wrap its result again.
        with private.without_transforms():
            return None if tensor.is_meta or why_opaque(tensor) else _made_plain(tensor)
    except (RuntimeError, TypeError):  # One tensor is lost, and no more.
        return None


def _made_plain(tensor: Tensor) -> tuple[Tensor, int] | None:
    tensor, unstored = stored_values(tensor)
    if _is_wrapper(tensor):
        return None  # The values of a fake nested tensor.
    tensor = tensor.as_subclass(Tensor)
    if tensor.dtype not in _NATIVE:
        tensor = tensor.float()
    if tensor.dim() > _MAX_DIMS:
        tensor = tensor.contiguous()
    return tensor, unstored


@contextlib.contextmanager
def unseen_by_job() -> Iterator[None]:
    """For operations of our own, which the job's modes must neither count nor change."""
    with torch.no_grad(), private.without_dispatch_modes(), private.without_autocast():
        yield


def extremes(tensor: Tensor) -> tuple[float, float]:
    """Its least and its greatest value, or NaN. It makes no copy, and waits for the device."""
    values = stored_values(tensor)[0]
    if values.numel() == 0:
        return 0, 0
    values = values.float() if values.element_size() == 1 else values
    return float(values.amin()), float(values.amax())


def parameters_of(optimizer: torch.optim.Optimizer) -> list[Tensor]:
    return list(itertools.chain.from_iterable(map(_params_of, optimizer.param_groups)))


def parameters_of_all(optimizers: Iterable[torch.optim.Optimizer]) -> list[Tensor]:
    return [each for one in optimizers for each in parameters_of(one)]


def all_finite(tensors: Iterable[Tensor | None]) -> bool:
    """False if there are none. It waits for the device."""
    norms = [each.norm(dtype=torch.float64) for each in tensors if each is not None]
    return bool(norms) and all(norm.isfinite() for norm in norms)


def any_gradient(parameters: Iterable[Tensor]) -> bool:
    return any(map(operator.is_not, map(gradient_of, parameters), itertools.repeat(None)))
