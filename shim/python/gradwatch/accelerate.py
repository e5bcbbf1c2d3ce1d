"""gradwatch for Accelerate: `gradwatch.accelerate.attach(accelerator)`, after `prepare`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import accelerate.accelerator
from torch import Tensor, nn

from gradwatch._act import spared
from gradwatch._adapter import AdaptedWatch, check_options, require
from gradwatch._log import warn
from gradwatch._loop import Loop
from gradwatch._options import check_optimizers, check_path

__all__ = ["attach"]

# What `save_state` writes.
_STATE_FILE = re.compile(
    r"(model|pytorch_model(_fsdp)?|optimizer|scheduler|sampler|scaler|dl_state_dict"
    r"|random_states|custom_checkpoint)(_\d+)*(\.(safetensors|bin|pt|pkl))?"
)


def attach(accelerator: accelerate.Accelerator, **options: Any) -> AdaptedWatch:
    """Watches every later step of the model and the optimizers that have been prepared. Collective.

    `options` are those of `Watch`, and `skip_overflow`. With `stop_on`, the optimizer's step raises
    `SystemExit(93)`. Returns the Watch.
    """
    if not isinstance(accelerator, accelerate.Accelerator):
        raise TypeError(f"accelerator must be an Accelerator, not {type(accelerator).__name__}")
    check_options(options, no_rerun_under="Accelerate; call watch.rerun in your loop")
    require("accelerate", accelerator, ("_models", "_optimizers", "unscale_gradients"))
    if engine := getattr(accelerator, "deepspeed_engine_wrapped", None):
        from gradwatch import deepspeed

        watch = deepspeed.attach(engine.engine, **options)
    else:
        watch = _watch_steps(accelerator, options)
    _follow_checkpoints(accelerator, watch)
    watch._pause_in(accelerator, "save_state", "load_state", "save_model")
    add_scalars(accelerator, lambda: watch, watch._wrap)
    return watch


def _follow_checkpoints(accelerator: Any, watch: AdaptedWatch) -> None:
    actions, stops = watch._session.actions, watch._session.options.stop_on
    warned = False

    def before_saving_over(folder: Path) -> None:
        nonlocal warned
        if not folder.is_dir() or not watch._response.must_keep(folder):
            return
        if all(_STATE_FILE.fullmatch(each.name) for each in folder.iterdir()):
            spared.set_aside(actions, folder, folder.parent)
        elif not warned:  # The script would miss its own files.
            warned = True
            warn(
                f"{folder} is saved over, and has other files, so it cannot be kept as the safe one"
            )

    def before_deleting(path: Any) -> bool:
        """Accelerate counts and numbers all that is in its folder, so it must leave that."""
        folder = Path(check_path("path", path))
        spared.set_aside(actions, folder, folder.parents[1])
        return not folder.exists()

    def save_state(
        original: Callable[..., Any], /, output_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not watch._response.may_save():
            watch._exit_if_stopped()
        if (
            stops
            and output_dir
            and not accelerator.project_configuration.automatic_checkpoint_naming
        ):
            if accelerator.is_main_process:
                before_saving_over(Path(check_path("path", output_dir)))
            accelerator.wait_for_everyone()
        folder = original(output_dir, *args, **kwargs)
        watch.checkpoint(folder)
        if stops and accelerator.is_main_process:
            spared.delete_released(actions)
        return folder

    def load_state(
        original: Callable[..., Any], /, input_dir: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        loaded = original(input_dir, *args, **kwargs)
        if input_dir:
            watch._note_loaded(input_dir)
        return loaded

    watch._wrap(accelerator, "save_state", save_state)
    watch._wrap(accelerator, "load_state", load_state)
    watch._spare_checkpoints_in(before_deleting, accelerate.accelerator)


def add_scalars(
    accelerator: Any, current: Callable[[], AdaptedWatch | None], wrap: Callable[..., object]
) -> None:
    """They join the script's own rows, so the tracker's step stays as it is."""
    last_step = None

    def log(
        original: Callable[..., Any], /, values: Any, step: Any = None, *args: Any, **kwargs: Any
    ) -> Any:
        nonlocal last_step
        last_step, watch = step, current()
        return original(
            {**values, **watch._take_scalars()} if watch else values, step, *args, **kwargs
        )

    def end_training(original: Callable[[], None]) -> None:
        watch = current()
        for tracker in (
            accelerator.trackers if watch and (left := watch._take_scalars(last=True)) else ()
        ):
            tracker.log(left, step=None if tracker.name == "wandb" else last_step)
        original()

    wrap(accelerator, "log", log)
    wrap(accelerator, "end_training", end_training)


def _watch_steps(accelerator: Any, options: dict[str, Any]) -> AdaptedWatch:
    optimizers, _ = check_optimizers(accelerator._optimizers)
    held = {
        id(each) for one in optimizers for group in one.param_groups for each in group["params"]
    }
    models: list[nn.Module] = [
        model for model in accelerator._models if not held.isdisjoint(map(id, model.parameters()))
    ]
    if len(models) != 1:
        raise ValueError(
            f"the prepared optimizers train {len(models)} prepared models; attach after prepare. "
            "For several models, give each a Watch, or use `gradwatch run --attach`"
        )
    watch = AdaptedWatch(models[0], optimizers, scaler=accelerator.scaler, **options)
    loop = Loop(watch, optimizers)

    def backward(original: Callable[..., None], /, loss: Tensor, **kwargs: Any) -> None:
        original(loss, **kwargs)
        loop.after_backward(loss.detach() / accelerator.gradient_accumulation_steps)

    def use(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if accelerator.sync_gradients:
            loop.end_step()
        return original(*args, **kwargs)

    watch._wrap(accelerator, "backward", backward)
    for method in ("unscale_gradients", "clip_grad_norm_", "clip_grad_value_"):
        watch._wrap(accelerator, method, use)
    for optimizer in accelerator._optimizers:
        watch._wrap(optimizer, "step", use)
        watch._exit_after(optimizer, "step")
    return watch
