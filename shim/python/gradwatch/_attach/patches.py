"""The places in PyTorch and the trainers at which an unedited script is overheard.

They are patched as each module is imported, since `from ... import` binds early.
"""

import contextlib
import functools
import io
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim.optimizer import (
    Optimizer,
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from gradwatch._adapter import exit_for_stop, exiting, wrap
from gradwatch._attach import options
from gradwatch._attach.peers import mark_rank, why_not_all_ranks
from gradwatch._attach.script import Script, say_attached
from gradwatch._log import unwatched_on_error, warn
from gradwatch._model.tensors import parameters_of
from gradwatch._observe.compiled import compile_only_beneath, never_compile_alone
from gradwatch._watch import Watch

_Original = Callable[..., Any]
_script = Script()


def _around(*owners: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Replaces a function with `replacement(original, ...)`, except in compiled code."""

    def install(replacement: Callable[..., Any]) -> None:
        original = getattr(owners[0], name)

        @never_compile_alone
        @functools.wraps(original)
        def patched(*args: Any, **kwargs: Any) -> Any:
            if torch.compiler.is_compiling():
                return original(*args, **kwargs)
            return replacement(original, *args, **kwargs)

        for owner in owners:
            setattr(owner, name, patched)

    return install


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _listen_for_calls() -> None:
    """Only until the model is found. A global hook would come too late for the model's own."""
    original = nn.Module.__call__
    if hasattr(original, "_gradwatch"):
        return

    @never_compile_alone
    def hear(module: nn.Module) -> None:
        _script.before_call(module)
        if not _script.is_waiting and nn.Module.__call__ is call:
            nn.Module.__call__ = original  # type: ignore[method-assign]

    @compile_only_beneath  # `torch.compile(model)` keeps this as the function that it compiles.
    def call(self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if not torch.compiler.is_compiling():
            hear(self)
        return original(self, *args, **kwargs)

    call._gradwatch = True  # type: ignore[attr-defined]
    nn.Module.__call__ = call  # type: ignore[method-assign]


def _patch_scaler(kind: type) -> None:
    @_around(kind, name="scale")
    def scale(original: _Original, self: Any, /, outputs: Any) -> Any:
        scaled = original(self, outputs)
        if self.is_enabled():
            _script.after_scaling(self, outputs, scaled)
        return scaled

    def unscale(
        original: _Original, self: Any, /, optimizer: Any, *args: Any, **kwargs: Any
    ) -> Any:
        _script.before_use(parameters_of(optimizer))
        return original(self, optimizer, *args, **kwargs)

    for name in {"unscale_", "step"} & vars(kind).keys():
        _around(kind, name=name)(unscale)


def _refuse_after_stop(*owners: Any, name: str) -> None:
    """A script may save in a `finally`, or at exit. Raising also keeps it from renaming files."""

    @_around(*owners, name=name)
    def save(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
        # Pickling a tensor saves it to memory, and another thread finishes an earlier save.
        to_memory = any(isinstance(each, io.BytesIO) for each in args)
        if (
            exiting.is_set()
            and not to_memory
            and threading.current_thread() is threading.main_thread()
        ):
            warn("nothing is saved, because the job was stopped for an incident")
            exit_for_stop()
        return original(*args, **kwargs)


def _patch_sharded_saves(module: ModuleType) -> None:
    for name in {"save", "async_save"} & vars(module).keys():
        _refuse_after_stop(module, name=name)


def _patch_torch(module: ModuleType) -> None:
    @_around(Watch, name="__init__")
    def make_watch(original: _Original, /, *args: Any, **kwargs: Any) -> None:
        if not _script.is_attaching and not _script.has_own_watch:
            _script.has_own_watch = True
            _script.step_aside()
            say_attached("nothing, because the script has a Watch of its own")
        original(*args, **kwargs)

    @_around(Optimizer, name="__init__")
    def make_optimizer(original: _Original, self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        _script.add_optimizer(self)
        if _script.is_waiting:
            _listen_for_calls()

    @_around(Optimizer, name="zero_grad")
    def zero_grad(original: _Original, self: Optimizer, /, *args: Any, **kwargs: Any) -> None:
        _script.before_clearing(parameters_of(self))
        original(self, *args, **kwargs)

    @_around(nn.Module, name="zero_grad")
    def zero_model(original: _Original, self: nn.Module, /, *args: Any, **kwargs: Any) -> None:
        _script.before_clearing(self.parameters())
        original(self, *args, **kwargs)

    @_around(torch.autograd, name="backward")
    def backward(original: _Original, /, tensors: Any, *args: Any, **kwargs: Any) -> None:
        if not _script.loops or _in_backward():  # Checkpointing has passes of its own.
            original(tensors, *args, **kwargs)
        else:
            run = functools.partial(original, tensors, *args, **kwargs)
            _script.backward(run, tensors, args[0] if args else kwargs.get("grad_tensors"))

    def clip(original: _Original, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        parameters = [parameters] if isinstance(parameters, Tensor) else list(parameters)
        with _script.clipping(parameters, args[0] if args else kwargs.get("max_norm")):
            return original(parameters, *args, **kwargs)

    _refuse_after_stop(torch, torch.serialization, name="save")
    _patch_scaler(torch.amp.GradScaler)
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _around(nn.utils, nn.utils.clip_grad, name=name)(clip)
    _around(nn.utils, name="clip_grads_with_norm_")(clip)

    def hook(action: Callable[[Optimizer], None]) -> Callable[..., None]:
        @never_compile_alone
        def at_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
            if not torch.compiler.is_compiling() and not _in_backward():
                action(optimizer)

        return at_step

    register_optimizer_step_pre_hook(hook(_script.before_update))
    register_optimizer_step_post_hook(hook(_script.after_update))

    if dist.is_available():
        from torch.distributed.algorithms.join import Join

        @_around(dist, dist.distributed_c10d, name="init_process_group")
        def init_process_group(original: _Original, /, *args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            with contextlib.suppress(Exception):
                mark_rank()
            return result

        @_around(Join, name="__init__")
        def join(
            original: _Original, self: Any, /, joinables: Any, *args: Any, **kwargs: Any
        ) -> None:
            for each in joinables:  # The vote must be among the hooks that it now collects.
                if isinstance(each, nn.Module):
                    _script.before_call(each)
            original(self, joinables, *args, **kwargs)


def _patch_fsdp(module: ModuleType) -> None:
    @_around(module.FullyShardedDataParallel, name="clip_grad_norm_")
    def clip(original: _Original, self: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        _script.before_use(self.parameters())
        return original(self, *args, **kwargs)


def _patch_accelerate(module: ModuleType) -> None:
    @_around(module.Accelerator, name="init_trackers")
    def init_trackers(original: _Original, self: Any, /, *args: Any, **kwargs: Any) -> None:
        from gradwatch.accelerate import add_scalars

        original(self, *args, **kwargs)
        add_scalars(self, lambda: _script.loops[0].watch if _script.loops else None, wrap)


@contextlib.contextmanager
def _in_trainer(
    what: str, attach: Callable[[dict[str, Any]], Callable[[], None] | None]
) -> Iterator[None]:
    """`attach` gets the options, and returns what undoes it."""
    if _script.has_own_watch or _script.is_attaching:
        yield
        return
    _script.step_aside()
    with _script.attaching(), contextlib.ExitStack() as stack:
        with unwatched_on_error():
            if reason := why_not_all_ranks():
                raise RuntimeError(reason)
            stack.callback(attach(options.read()) or list)
            say_attached(what)
        yield


def _exit_if_any_stopped(callbacks: list[Any]) -> None:
    """The script does not know of the stop, and would go on to save and to upload its model."""
    if any(each.stopped for each in callbacks):
        exit_for_stop()


def _patch_transformers(module: ModuleType) -> None:
    @_around(module.Trainer, name="train")
    def train(original: _Original, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        run = functools.partial(original, self)
        callbacks = []

        def attach(chosen: dict[str, Any]) -> Callable[[], None]:
            from gradwatch.transformers import _add_callback

            nonlocal run
            callback = _add_callback(self, chosen)
            callbacks.append(callback)
            callback.forgiving = True
            run = functools.partial(callback.train, run)
            return functools.partial(self.remove_callback, callback)

        with _in_trainer(f"the {type(self).__name__}", attach):
            output = run(*args, **kwargs)
        _exit_if_any_stopped(callbacks)
        return output


def _patch_lightning(module: ModuleType) -> None:
    @_around(module.Trainer, name="fit")
    def fit(original: _Original, self: Any, /, *args: Any, **kwargs: Any) -> Any:
        callbacks = []

        def attach(chosen: dict[str, Any]) -> Callable[[], None]:
            from gradwatch.lightning import _UnaskedCallback

            chosen.pop("log", None)  # It writes to the trainer's loggers.
            callback = _UnaskedCallback(log=bool(self.loggers), per_layer=False, **chosen)
            callbacks.append(callback)
            self.callbacks.insert(0, callback)
            return lambda: self.callbacks.remove(callback) if callback in self.callbacks else None

        with _in_trainer("Lightning's Trainer", attach):
            output = original(self, *args, **kwargs)
        _exit_if_any_stopped(callbacks)
        return output


def _patch_deepspeed(module: ModuleType) -> None:
    watches = []

    @_around(module.DeepSpeedEngine, name="__init__")
    def make_engine(original: _Original, self: Any, /, *args: Any, **kwargs: Any) -> None:
        def attach(chosen: dict[str, Any]) -> None:
            from gradwatch import deepspeed

            watches.append(deepspeed.attach(self, **chosen))

        _script.step_aside()
        original(self, *args, **kwargs)
        if getattr(self.optimizer, "param_groups", None):  # Not a reference model.
            with _in_trainer("the DeepSpeed engine", attach):
                pass


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch": _patch_torch,
    "safetensors.torch": lambda it: _refuse_after_stop(it, name="save_file"),
    "torch.distributed.checkpoint": _patch_sharded_saves,
    "torch.distributed.fsdp": _patch_fsdp,
    "torch.distributed.fsdp.sharded_grad_scaler": lambda it: _patch_scaler(it.ShardedGradScaler),
    "accelerate.accelerator": _patch_accelerate,
    "deepspeed.runtime.engine": _patch_deepspeed,
    "lightning.pytorch.trainer.trainer": _patch_lightning,
    "pytorch_lightning.trainer.trainer": _patch_lightning,
    "transformers.modeling_utils": lambda it: _refuse_after_stop(
        it.PreTrainedModel, name="save_pretrained"
    ),
    "transformers.trainer": _patch_transformers,
}


def patch(module: ModuleType) -> None:
    _PATCHES[module.__name__](module)
