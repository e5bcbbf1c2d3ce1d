"""The places in PyTorch and the trainers at which an unedited script is overheard.

They are patched as each module is imported, since `from ... import` binds early.
"""

import io
import threading
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradwatch._core import on_error
from gradwatch._log import say_unwatched, warn
from gradwatch._torch.attach import options
from gradwatch._torch.attach.peers import mark_rank, why_not_all_ranks
from gradwatch._torch.attach.script import Script, say_attached
from gradwatch._torch.model.tensors import parameters_of
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.follower import exit_for_stop, exiting
from gradwatch._torch.vote.meeting import promise_to_come
from gradwatch._watch import Watch

_script = Script()
_patches = Patches(_script.fail)  # They last as long as the process.
_until_found = Patches(_script.fail)
_patch = _patches.patch


def _hear_call(call: Call) -> None:
    try:
        _script.before_call(call.args[0])
    finally:
        if not _script.is_waiting:
            _until_found.close()


def _after_new_optimizer(call: Call) -> None:
    """Modules' calls are heard only until the model is found. A global hook would come too late."""
    _script.add_optimizer(call.args[0])
    _until_found.close()
    if _script.is_waiting:
        _until_found.patch(nn.Module, "__call__", _hear_call)


def _before_new_watch(call: Call) -> None:
    if not _script.is_attaching and not _script.has_own_watch:
        _script.has_own_watch = True
        _script.step_aside()
        say_attached("nothing, because the script has a Watch of its own")


def _patch_scaler(kind: type) -> None:
    _patch(kind, "scale", after=_script.after_scaling)
    if "step" in vars(kind):  # It calls no optimizer for a step that it skips.
        _patch(kind, "step", lambda call: _script.before_use(call.argument(1, "optimizer")))


def _refuse_after_stop(call: Call) -> None:
    """A script may save in a `finally`, or at exit. Raising also keeps it from renaming files."""
    # Pickling a tensor saves it to memory, and another thread finishes an earlier save.
    to_memory = any(isinstance(each, io.BytesIO) for each in call.args)
    if exiting.is_set() and not to_memory and threading.current_thread() is threading.main_thread():
        warn("nothing is saved, because the job was stopped for an incident")
        exit_for_stop()


def _patch_sharded_saves(module: ModuleType) -> None:
    for name in {"save", "async_save"} & vars(module).keys():
        _patch(module, name, _refuse_after_stop)


def _after_new_group() -> None:
    mark_rank()
    promise_to_come()


def _before_join(call: Call) -> None:
    for each in call.argument(1, "joinables"):  # The vote must be among the hooks that it collects.
        if isinstance(each, nn.Module):
            _script.before_call(each)


def _patch_torch(module: ModuleType) -> None:
    _patch(Watch, "__init__", _before_new_watch)
    _patch(Optimizer, "__init__", after=_after_new_optimizer)
    _patch(
        Optimizer, "zero_grad", lambda call: _script.before_clearing(parameters_of(call.args[0]))
    )
    _patch(nn.Module, "zero_grad", lambda call: _script.before_clearing(call.args[0].parameters()))
    _patch(torch.autograd, "backward", _script.before_backward, _script.after_backward)
    _patch(torch.serialization, "save", _refuse_after_stop, aliases=[torch])
    _patch_scaler(torch.amp.GradScaler)
    _patches.around_optimizer_steps(_script.before_update, _script.after_update)
    if dist.is_available():
        from torch.distributed.algorithms.join import Join

        _patch(
            dist.distributed_c10d,
            "init_process_group",
            after=lambda call: _after_new_group(),
            aliases=[dist],
        )
        _patch(Join, "__init__", _before_join)


def _patch_accelerate(module: ModuleType) -> None:
    def after_init(call: Call) -> None:
        from gradwatch.accelerate import add_scalars

        add_scalars(call.args[0], lambda: _script.loops[0] if _script.loops else None, _patches)

    _patch(module.Accelerator, "init_trackers", after=after_init)


def _attach_to_trainer(
    call: Call, what: str, attach: Callable[[Call, dict[str, Any]], None]
) -> None:
    """For the length of the call. `attach` gets the options."""
    if _script.has_own_watch or _script.is_attaching:
        return
    _script.step_aside()
    call.contexts.enter_context(_script.attaching())
    with on_error(say_unwatched):
        if reason := why_not_all_ranks():
            raise RuntimeError(reason)
        attach(call, options.read())
        say_attached(what)


def _exit_if_stopped(callback: Any) -> Callable[..., None]:
    """The script does not know of the stop, and would go on to save and to upload its model."""
    return lambda kind, *rest: exit_for_stop() if kind is None and callback.stopped else None


def _attach_to_transformers(call: Call, chosen: dict[str, Any]) -> None:
    from gradwatch.transformers import add_callback

    callback = add_callback(call.args[0], chosen)
    callback.forgiving = True
    call.contexts.push(_exit_if_stopped(callback))
    call.contexts.callback(call.args[0].remove_callback, callback)
    callback.around_train(call, position=1)


def _attach_to_lightning(call: Call, chosen: dict[str, Any]) -> None:
    from gradwatch.lightning import UnaskedCallback

    trainer = call.args[0]
    chosen.pop("log", None)  # It writes to the trainer's loggers.
    callback = UnaskedCallback(log=bool(trainer.loggers), per_layer=False, **chosen)
    trainer.callbacks.insert(0, callback)
    call.contexts.push(_exit_if_stopped(callback))
    call.contexts.callback(
        lambda: callback in trainer.callbacks and trainer.callbacks.remove(callback)
    )


def _patch_transformers(module: ModuleType) -> None:
    _patch(
        module.Trainer,
        "train",
        lambda call: _attach_to_trainer(
            call, f"the {type(call.args[0]).__name__}", _attach_to_transformers
        ),
    )


def _patch_lightning(module: ModuleType) -> None:
    _patch(
        module.Trainer,
        "fit",
        lambda call: _attach_to_trainer(call, "Lightning's Trainer", _attach_to_lightning),
    )


def _patch_deepspeed(module: ModuleType) -> None:
    watches = []

    def attach(call: Call, chosen: dict[str, Any]) -> None:
        from gradwatch import deepspeed

        watches.append(deepspeed.attach(call.args[0], **chosen))

    def after_init(call: Call) -> None:
        with call.contexts:
            if getattr(call.args[0].optimizer, "param_groups", None):  # Not a reference model.
                _attach_to_trainer(call, "the DeepSpeed engine", attach)

    _patch(module.DeepSpeedEngine, "__init__", lambda call: _script.step_aside(), after_init)


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch": _patch_torch,
    "safetensors.torch": lambda it: _patch(it, "save_file", _refuse_after_stop),
    "torch.distributed.checkpoint": _patch_sharded_saves,
    "torch.distributed.fsdp.sharded_grad_scaler": lambda it: _patch_scaler(it.ShardedGradScaler),
    "accelerate.accelerator": _patch_accelerate,
    "deepspeed.runtime.engine": _patch_deepspeed,
    "lightning.pytorch.trainer.trainer": _patch_lightning,
    "pytorch_lightning.trainer.trainer": _patch_lightning,
    "transformers.modeling_utils": lambda it: _patch(
        it.PreTrainedModel, "save_pretrained", _refuse_after_stop
    ),
    "transformers.trainer": _patch_transformers,
}


def patch(module: ModuleType) -> None:
    _PATCHES[module.__name__](module)
