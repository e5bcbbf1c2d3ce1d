"""gradwatch for Accelerate: `gradwatch.accelerate.attach(accelerator)`, after `prepare`."""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

import accelerate
import accelerate.accelerator

from gradwatch._options import check_optimizers, check_path
from gradwatch._torch.patches import Call, Patches
from gradwatch._torch.trainers.follower import AdaptedWatch, Follower
from gradwatch._torch.trainers.options import check_options, require
from gradwatch._torch.trainers.plain_loop import PlainLoop
from gradwatch._torch.trainers.spec import Spec
from gradwatch._torch.vote.meeting import comes, digest

__all__ = ["attach"]

# What `save_state` writes.
_STATE_FILE = re.compile(
    r"(model|pytorch_model(_fsdp)?|optimizer|scheduler|sampler|scaler|dl_state_dict"
    r"|random_states|custom_checkpoint)(_\d+)*(\.(safetensors|bin|pt|pkl))?"
)
_FOR_MAIN_PROCESS = 10.0  # Seconds.

_STEPS = Spec(uses=["_optimizers.*.step"], steps=["_optimizers.*.step"])
_SAVES = Spec(
    pauses=("save_state", "load_state", "save_model"),
    saves={"save_state": lambda accelerator, call: call.result},
    loads={"load_state": lambda accelerator, call: call.argument(0, "input_dir")},
    all_ranks_save=False,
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

        follower = deepspeed.follow(engine.engine, options)
        deepspeed.follow_checkpoints(follower, engine.engine)
    else:
        follower = _follow_steps(accelerator, options)
    if follower.session.options.stop_on:
        _spare_checkpoints(accelerator, follower)
    _SAVES.apply(follower, accelerator)
    add_scalars(accelerator, lambda: follower, follower.session.patches)
    return follower.watch


def _follow_steps(accelerator: Any, options: dict[str, Any]) -> Follower:
    optimizers, _ = check_optimizers(accelerator._optimizers)  # noqa: SLF001
    held = {
        id(each) for one in optimizers for group in one.param_groups for each in group["params"]
    }
    prepared = accelerator._models  # noqa: SLF001
    models = [each for each in prepared if not held.isdisjoint(map(id, each.parameters()))]
    if len(models) != 1:
        raise ValueError(
            f"the prepared optimizers train {len(models)} prepared models; attach after prepare. "
            "For several models, give each a Watch, or use `gradwatch run --attach`"
        )
    loop = PlainLoop(models, optimizers, scaler=accelerator.scaler, **options)

    def after_backward(call: Call) -> None:
        loss = call.argument(0, "loss").detach() / accelerator.gradient_accumulation_steps
        loop.after_backward(loss, is_last=accelerator.sync_gradients)

    loop.patch(accelerator, "backward", lambda call: loop.before_backward(), after_backward)
    _STEPS.apply(loop, accelerator)
    return loop


def _spare_checkpoints(accelerator: Any, follower: Follower) -> None:
    session, rank = follower.session, follower.session.rank

    def before_saving_over(call: Call) -> None:
        """The main process may save alone, so it waits for nobody. The others wait for it."""
        given, store = call.argument(0, "output_dir"), session.group.store
        if not given or accelerator.project_configuration.automatic_checkpoint_naming:
            return
        folder = Path(check_path("path", given))
        ready = f"saving/{digest((str(folder), session.vote.held))}"
        if not accelerator.is_main_process:
            comes(store, ready, _FOR_MAIN_PROCESS)
            return
        if folder.is_dir() and follower.must_keep(folder):
            if all(_STATE_FILE.fullmatch(each.name) for each in folder.iterdir()):
                rank.set_aside(bytes(folder), bytes(folder.parent))
            else:  # The script would miss its own files.
                why = f"{folder} is saved over, and has other files"
                session.say(f"{why}, so it cannot be kept as the safe one", "saved over")
        if store is not None:
            store.set(ready, "")

    def before_deleting(path: Any) -> bool:
        """Accelerate counts and numbers all that is in its folder, so a spared save moves out."""
        folder = Path(check_path("path", path))
        rank.set_aside(bytes(folder), bytes(folder.parents[1]))
        return not folder.exists()

    follower.patch(
        accelerator,
        "save_state",
        before_saving_over,
        lambda call: rank.delete_released() if accelerator.is_main_process else None,
    )
    follower.spare_checkpoints_in(before_deleting, accelerate.accelerator)


def add_scalars(accelerator: Any, current: Callable[[], Follower | None], patches: Patches) -> None:
    """Adds gradwatch's scalars to the script's own rows, so the tracker's step stays as it is."""
    last_step = None

    def before_log(call: Call) -> None:
        nonlocal last_step
        last_step = call.argument(1, "step")
        if follower := current():
            follower.add_logged(call.argument(0, "values"))
            values = {**call.argument(0, "values"), **follower.take_scalars()}
            call.kwargs.pop("values", None)
            call.args = (values, *call.args[1:])

    def before_end(call: Call) -> None:
        if (follower := current()) and (left := follower.take_scalars(last=True)):
            for tracker in accelerator.trackers:
                tracker.log(left, step=None if tracker.name == "wandb" else last_step)

    patches.patch(accelerator, "log", before_log)
    patches.patch(accelerator, "end_training", before_end)
