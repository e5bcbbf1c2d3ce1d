"""Observing from inside a torch.compile graph, through an operator that the compiler cannot open.

The operator is an ordered side effect, so it is neither dropped, reordered nor recomputed. It is
told where it is by a tensor, not a number, so that blocks that share code also share one graph.

That tensor is on the CPU, and is the first argument, from which Inductor takes the operator's
device. So every version keeps the operator out of its CUDA graphs, though not all heed the tag.
"""

import functools
import itertools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor

# Takes the tensor, the rest of its name, whether it is a gradient, and whether gradients were on.
Receiver = Callable[[Tensor, str, bool, bool], None]

_Function = TypeVar("_Function", bound=Callable[..., Any])

_receivers: dict[int, Receiver] = {}
_numbers = itertools.count()


def _deliver(token: Tensor, tensor: Tensor, path: str, is_grad: bool, grad_enabled: bool) -> None:
    # A graph may outlive the Watch that it was compiled under.
    if (receiver := _receivers.get(int(token))) is not None:
        receiver(tensor, path, is_grad, grad_enabled)


def _is_possible() -> bool:
    # 2.10 has such operators, but cannot trace a gradient hook that calls one.
    return torch.__version__ >= "2.11.0a0" and hasattr(
        torch.library.Library, "_register_effectful_op"
    )


def _define() -> torch.library.Library:
    from torch._library.effects import EffectType

    library = torch.library.Library("gradwatch", "DEF")
    library.define(
        "observe(Tensor token, Tensor tensor, str path, bool is_grad, bool grad_enabled) -> ()",
        tags=(torch.Tag.flexible_layout, torch.Tag.cudagraph_unsafe),
    )
    library.impl("observe", _deliver, "CompositeExplicitAutograd")
    torch.library.register_fake("gradwatch::observe", lambda *arguments: None, lib=library)
    library._register_effectful_op("gradwatch::observe", EffectType.ORDERED)
    return library


available = _is_possible()
_library = _define() if available else None
_has_export_flag = hasattr(torch.compiler, "_is_exporting_flag")


def is_exporting() -> bool:
    """In PyTorch 2.11, `torch.compiler.is_exporting()` is true under every `torch.compile`."""
    compiler: Any = torch.compiler
    return bool(compiler._is_exporting_flag if _has_export_flag else compiler.is_exporting())


def never_compile_alone(function: _Function) -> _Function:
    """It is still traced as part of its caller, but runs eagerly where it would be a graph.

    Under `module.compile()` a hook would be one, recompiled for each sort of output up to a limit
    that `fullgraph=True` makes an error.
    """
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))
        return function

    # PyTorch 2.6 can skip a frame, but would still compile what that frame calls.
    def eagerly(*args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():
            return function(*args, **kwargs)
        compiler = frames.set_eval_frame(None)
        try:
            return function(*args, **kwargs)
        finally:
            frames.set_eval_frame(compiler)

    frames.skip_code(eagerly.__code__)
    return cast(_Function, functools.wraps(function)(eagerly))


def compile_only_beneath(function: _Function) -> _Function:
    """For a wrapper of the job's own code. It never starts a graph, and what it calls still may."""
    frames: Any = torch._C._dynamo.eval_frame
    if hasattr(frames, "set_code_exec_strategy"):
        strategy = frames._FrameExecStrategy(frames._FrameAction.SKIP, frames._FrameAction.DEFAULT)
        frames.set_code_exec_strategy(function.__code__, strategy)
    else:
        frames.skip_code(function.__code__)
    return function


def register(receiver: Receiver) -> Tensor:
    """Returns the token to observe with."""
    number = next(_numbers)
    _receivers[number] = receiver
    return torch.tensor(number, device="cpu")


def unregister(token: Tensor) -> None:
    del _receivers[int(token)]


def observe(tensor: Tensor, token: Tensor, path: str, values: bool, grads: bool) -> None:
    """While the compiler traces."""
    if values:
        torch.ops.gradwatch.observe(token, _plain(tensor), path, False, torch.is_grad_enabled())
    if grads and tensor.requires_grad and not isinstance(tensor, torch.nn.Parameter):

        def hook(grad: Tensor) -> None:
            torch.ops.gradwatch.observe(token, _plain(grad), path, True, True)

        tensor.register_hook(hook)


def _plain(tensor: Tensor) -> Tensor:
    tensor = tensor.detach()
    return tensor.to_local() if hasattr(tensor, "placements") else tensor  # type: ignore[attr-defined]
