"""The places in PyTorch and the trainers at which an unedited script is overheard.

They are patched as each module is imported, since `from ... import` binds early.
"""

import contextlib
import functools
import gc
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from gradwatch._core import on_error
from gradwatch._log import say_unwatched
from gradwatch._rank.stopping import exit_for_stop
from gradwatch._torch.attach import options
from gradwatch._torch.attach.jobs import Jobs, say_attached
from gradwatch._torch.attach.peers import mark_rank, why_not_all_ranks
from gradwatch._torch.attach.pipelines import follow_schedules
from gradwatch._torch.attach.saves import Saves
from gradwatch._torch.attach.script import Script
from gradwatch._torch.model.tensors import parameters_of
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.vote.meeting import promise_to_come
from gradwatch._watch import Watch

_jobs = Jobs()
_script, _saves = Script(_jobs), Saves(_jobs)
_patches = Patches(_jobs.fail)  # They last as long as the process.
_until_found = Patches(_jobs.fail)
_patch = _patches.patch
_until_optimizer = Patches(_jobs.fail)
_RAY_THREAD = "ray.train.v2._internal.execution.worker_group.thread_runner"


def _lose_save(error: Exception) -> None:
    for loop in _jobs.loops:
        loop.session.say.failure("a save or a load cannot be followed", error)
        loop.session.rank.note_unseen("some checkpoints", "a save could not be followed")


_patch_storage = Patches(_lose_save).patch


def _hear_call(call: Call) -> None:
    try:
        _jobs.find_in_call(call.args[0])
    finally:
        if not _jobs.is_waiting:
            _until_found.close()


def _after_new_optimizer(call: Call) -> None:
    """Modules' calls are heard only until the model is found. A global hook would come too late."""
    _jobs.add_optimizer(call.args[0])
    _until_optimizer.close()
    _until_found.close()
    if _jobs.is_waiting:
        _until_found.patch(nn.Module, "__call__", _hear_call)


def _before_new_watch(call: Call) -> None:
    if not _jobs.is_attaching and not _jobs.has_own_watch:
        _jobs.has_own_watch = True
        _jobs.step_aside()
        say_attached("nothing more, because the script has a Watch of its own, or an adapter")


def _patch_scaler(kind: type) -> None:
    _patch(kind, "scale", after=_script.after_scaling)
    if "step" in vars(kind):  # It calls no optimizer for a step that it skips.
        _patch(kind, "step", lambda call: _script.before_use(call.argument(1, "optimizer")))


def _patch_save(owner: Any, name: str, value: str, target: str, **more: Any) -> None:
    """`value` and `target` name its first two arguments."""
    _patch_storage(
        owner,
        name,
        lambda call: _saves.around_save(call, call.argument(0, value), call.argument(1, target)),
        **more,
    )


def _patch_load(owner: Any, name: str, source: str, **more: Any) -> None:
    _patch_storage(
        owner, name, lambda call: _saves.around_load(call, call.argument(0, source)), **more
    )


def _patch_safetensors(module: ModuleType) -> None:
    _patch_save(module, "save_file", "tensors", "filename")
    _patch_load(module, "load_file", "filename")


def _patch_sharded_saves(module: ModuleType) -> None:
    def around_save(call: Call) -> None:
        target = call.kwargs.get("checkpoint_id") or call.argument(1, "storage_writer")
        _saves.around_save(call, call.argument(0, "state_dict"), target)

    def around_load(call: Call) -> None:
        source = call.kwargs.get("checkpoint_id") or call.argument(1, "storage_reader")
        _saves.around_load(call, source, into=call.argument(0, "state_dict"))

    for name in {"save", "async_save", "save_state_dict"} & vars(module).keys():
        _patch_storage(module, name, around_save)
    _patch_storage(module, "load", around_load)


def _patch_folder_save(kind: type, name: str, folder: str) -> None:
    _patch_storage(
        kind, name, lambda call: _saves.around_save(call, None, call.argument(1, folder))
    )


def _before_backward(call: Call) -> None:
    with on_error(_lose_save):
        _saves.before_backward()
    _script.before_backward(call)


def _patch_ray(module: ModuleType) -> None:
    """Ray Train kills its workers once their function has returned or raised."""

    def before_run(call: Call) -> None:
        target = call.kwargs.pop("target", None) or call.args[1]

        @functools.wraps(target)
        def run() -> object:
            with contextlib.ExitStack() as stack:
                stack.push(lambda kind, error, trace: _jobs.close(error))
                return target()

        call.args = (call.args[0], run)

    _patch(module.ThreadRunner, "run", before_run)


def _after_new_group() -> None:
    mark_rank()
    promise_to_come()


def _before_join(call: Call) -> None:
    for each in call.argument(1, "joinables"):  # The vote must be among the hooks that it collects.
        if isinstance(each, nn.Module):
            _jobs.find_in_call(each)


def _patch_torch(module: ModuleType) -> None:
    _patch(Watch, "__init__", _before_new_watch)
    _patch(Optimizer, "__init__", after=_after_new_optimizer)
    # A script does these when it needs the memory of a model that it has dropped.
    _patch(gc, "collect", after=lambda call: _jobs.release_dropped())
    for owner, name in ((torch.cuda, "empty_cache"), (nn.Module, "to"), (nn.Module, "cuda")):
        _patch(owner, name, lambda call: _jobs.release_dropped())
    _patch(
        Optimizer, "zero_grad", lambda call: _script.before_clearing(parameters_of(call.args[0]))
    )
    _patch(nn.Module, "zero_grad", lambda call: _script.before_clearing(call.args[0].parameters()))
    _patch(torch.autograd, "backward", _before_backward, _script.after_backward)
    _until_optimizer.patch(torch.autograd, "grad", _script.before_gradients)
    _patch_save(torch.serialization, "save", "obj", "f", aliases=[torch])
    _patch_load(torch.serialization, "load", "f", aliases=[torch])
    _patch_storage(nn.Module, "load_state_dict", _saves.before_filling)
    if _RAY_THREAD in sys.modules:
        _patch_ray(sys.modules[_RAY_THREAD])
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

        add_scalars(call.args[0], lambda: _jobs.loops[0] if _jobs.loops else None, _patches)

    _patch(module.Accelerator, "init_trackers", after=after_init)
    _patch_folder_save(module.Accelerator, "save_state", "output_dir")
    _patch_storage(
        module.Accelerator,
        "load_state",
        lambda call: _saves.around_load(call, call.argument(1, "input_dir")),
    )


def _attach_to_trainer(
    call: Call, what: str, attach: Callable[[Call, dict[str, Any]], None]
) -> None:
    """For the length of the call. `attach` gets the options."""
    if _jobs.has_own_watch or _jobs.is_attaching:
        return
    _jobs.step_aside()
    call.contexts.enter_context(_jobs.attaching())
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

    _patch(module.DeepSpeedEngine, "__init__", lambda call: _jobs.step_aside(), after_init)


_PATCHES: dict[str, Callable[[ModuleType], None]] = {
    "torch": _patch_torch,
    "safetensors.torch": _patch_safetensors,
    "torch.distributed.checkpoint": _patch_sharded_saves,
    "torch.distributed.fsdp.sharded_grad_scaler": lambda it: _patch_scaler(it.ShardedGradScaler),
    "accelerate.accelerator": _patch_accelerate,
    "deepspeed.runtime.engine": _patch_deepspeed,
    "lightning.pytorch.trainer.trainer": _patch_lightning,
    "pytorch_lightning.trainer.trainer": _patch_lightning,
    "transformers.modeling_utils": lambda it: _patch_folder_save(
        it.PreTrainedModel, "save_pretrained", "save_directory"
    ),
    "peft.peft_model": lambda it: _patch_folder_save(
        it.PeftModel, "save_pretrained", "save_directory"
    ),
    "torch.distributed.pipelining.schedules": lambda it: follow_schedules(
        it, _jobs, _script, _patches
    ),
    _RAY_THREAD: _patch_ray,
    "transformers.trainer": _patch_transformers,
}


def patch(module: ModuleType) -> None:
    _PATCHES[module.__name__](module)
