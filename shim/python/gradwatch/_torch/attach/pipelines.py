"""One step of a `torch.distributed.pipelining` schedule is followed as one backward pass."""

from types import ModuleType

import torch
from torch import Tensor

from gradwatch._torch import private
from gradwatch._torch.attach.jobs import Jobs
from gradwatch._torch.attach.script import Script
from gradwatch._torch.patches import Call, Patches


def follow_schedules(module: ModuleType, jobs: Jobs, script: Script, patches: Patches) -> None:
    losses: list[Tensor] = []

    def before_step(call: Call) -> None:
        schedule = call.args[0]
        if jobs.is_on and private.schedule_trains(schedule):
            stages = vars(schedule).get(private.STAGES) or [vars(schedule)[private.STAGE]]
            jobs.find_in_stages([stage.submod for stage in stages])
            for loop in jobs.loops:
                loop.before_backward()
        losses.clear()
        jobs.in_schedule = True
        call.contexts.callback(setattr, jobs, "in_schedule", False)

    def keep_losses(call: Call) -> None:
        losses.extend(
            each.detach().float().mean() for each in private.schedule_losses(call.args[0])
        )

    def after_step(call: Call) -> None:
        schedule = call.args[0]
        if jobs.is_on and private.schedule_trains(schedule):
            # The gradients have been divided among the micro-batches, unless the script does that.
            add = torch.mean if getattr(schedule, "scale_grads", False) else torch.sum
            loss = add(torch.stack(losses)) if losses else None
            script.after_pass(loss, is_last=call.kwargs.get("finalize_gradients", True))

    for kind in (module.PipelineScheduleSingle, module.PipelineScheduleMulti):
        patches.patch(kind, "step", before_step, after_step)
        for name in vars(kind).keys() & private.STAGE_PROBES:
            patches.patch(kind, name, lambda call: call.contexts.enter_context(script.muted()))
    patches.patch(module.PipelineScheduleSingle.__base__, private.COLLECTS_LOSSES, keep_losses)
