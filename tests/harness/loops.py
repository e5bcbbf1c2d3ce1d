"""Random training loops, made of the things that real loops do."""

import contextlib
import copy
import dataclasses
import random

import torch
from torch import nn

import gradwatch
from harness.models import break_backward, break_forward

WIDTH = 6
EVENTS = (
    "evaluate",
    "drop",
    "retry",
    "new head",
    "new group",
    "new optimizer",
    "jacobian",
    "pause",
)


@dataclasses.dataclass(frozen=True)
class Plan:
    seed: int
    steps: int
    micro_batches: int
    update: str
    norm: bool
    lazy_from: int
    tells_of_optimizer: bool
    events: dict
    restart_at: int | None
    ending: type | None
    fault: tuple | None  # Its step, micro-batch, module and phase.

    @staticmethod
    def draw(seed):
        r = random.Random(seed)
        steps = r.randint(8, 30)
        update = r.choice(("plain", "scaler", "guard", "closure", "in backward"))
        micro_batches = 1 if update == "in backward" else r.randint(1, 3)
        events = {r.randrange(steps): r.choice(EVENTS) for _ in range(r.randint(0, 6))}
        if r.random() < 0.02:
            events[r.randrange(steps)] = "export"
        restart_at = r.choice((None, None, r.randint(2, steps - 5)))
        module = r.choice(("blocks.0", "blocks.1", "left", "right", "head"))
        step = r.randint((restart_at or 0) + 2, steps - 2)
        fault = step, r.randrange(micro_batches), module, r.choice(("forward", "backward"))
        return Plan(
            seed=seed,
            steps=steps,
            micro_batches=micro_batches,
            update=update,
            norm=r.random() < 0.4,
            lazy_from=r.randrange(2 * steps),
            tells_of_optimizer=update == "guard" or r.random() < 0.5,
            events=events,
            restart_at=restart_at,
            ending=r.choice((None, None, None, MemoryError, KeyboardInterrupt)),
            fault=r.choice((None, fault)),
        )


class Net(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.stem = nn.Linear(WIDTH, WIDTH)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Linear(WIDTH, WIDTH), nn.BatchNorm1d(WIDTH) if norm else nn.Identity(), nn.Tanh()
            )
            for _ in range(2)
        )
        self.left, self.right = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.head, self.late = nn.Linear(WIDTH, 2), nn.LazyLinear(2)

    def forward(self, x, late=False):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        x = self.left(x).tanh() + self.right(x).tanh()
        return self.head(x) + self.late(x) if late else self.head(x)


class Loop:
    """Runs a plan, watched or not. With the Guard, the unwatched loop skips bad steps by hand."""

    def __init__(self, plan, job=None):
        torch.manual_seed(plan.seed)
        self.plan, self.job = plan, job
        self.model = Net(plan.norm)
        self.scaler = torch.amp.GradScaler("cpu", 256.0, enabled=plan.update == "scaler")
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.02, momentum=0.5)
        self.each = {}  # For each parameter, its own optimizer.
        self.squares = []
        self.watch = self.guard = None
        self.reordered = set()  # Steps in which the Watch got the parameters in another order.
        self.norms = {}  # By step: the reported norm, and the true one.
        self.sound = {}  # By step: whether the weights and buffers after it are finite.

    def run(self):
        plan = self.plan
        if plan.restart_at is not None:
            self._attempt(range(plan.restart_at), MemoryError)
        self._attempt(range(plan.restart_at or 0, plan.steps), plan.ending)
        return self

    def state(self):
        values = self.model.state_dict(keep_vars=True)
        return {key: value for key, value in values.items() if not nn.parameter.is_lazy(value)}

    def _attempt(self, steps, ending):
        if self.job:
            self.watch = gradwatch.Watch(
                self.model, self.optimizer, scaler=self.scaler, job=self.job
            )
            self.guard = gradwatch.Guard(self.watch) if self.plan.update == "guard" else None
        with contextlib.suppress(ending or ()), self.watch or contextlib.nullcontext():
            for step in steps:
                self._event(self.plan.events.get(step), step)
                self._step(step)
                self.sound[step] = all(value.isfinite().all() for value in self.state().values())
            if ending:
                raise ending("planted")

    def _loss(self, step, poison=1.0):
        x = torch.randn(8, WIDTH) * poison
        loss = (self.model(x, step >= self.plan.lazy_from) - x[:, :2]).square().mean()
        return loss + getattr(self.model, "extra", torch.zeros(1)).square().sum()

    def _event(self, event, step):
        model = self.model
        if event in ("evaluate", "jacobian", "export"):
            x = torch.randn(4, WIDTH)
            model.eval()
            if event == "jacobian":
                torch.autograd.functional.jacobian(model, x, vectorize=True)
            elif event == "export":
                program = torch.export.export(model.blocks[0], (x,), strict=False)
                assert "gradwatch" not in str(program.graph)
            else:
                model(x * torch.nan)
            model.train()
        elif event in ("drop", "retry"):
            buffers = copy.deepcopy(list(model.buffers()))
            loss = self._loss(step, torch.nan)
            if event == "retry" and self.plan.update != "in backward":
                loss.backward()
                model.zero_grad()
            for buffer, earlier in zip(model.buffers(), buffers, strict=True):
                buffer.copy_(earlier)
        elif event == "new head":
            old = set(map(id, model.head.parameters()))
            model.head = nn.Linear(WIDTH, 2)
            group = self.optimizer.param_groups[0]
            kept = [parameter for parameter in group["params"] if id(parameter) not in old]
            group["params"] = [*kept, *model.head.parameters()]
        elif event == "new group" and not hasattr(model, "extra"):
            model.extra = nn.Parameter(torch.ones(3))
            self.optimizer.add_param_group({"params": [model.extra]})
        elif event == "new optimizer":
            earlier = [
                id(each) for group in self.optimizer.param_groups for each in group["params"]
            ]
            self.optimizer = torch.optim.Adam(model.parameters(), lr=0.003)
            if self.plan.tells_of_optimizer and earlier != list(map(id, model.parameters())):
                self.reordered.add(step)
            if self.watch and self.plan.tells_of_optimizer:
                self.watch.set_optimizer(self.optimizer)
        elif event == "pause" and self.watch:
            with self.watch.paused():
                copy.deepcopy(model.blocks)

    def _passes(self, step):
        plan, total = self.plan, 0
        for micro_batch in range(plan.micro_batches):
            handle = None
            if plan.fault and plan.fault[:2] == (step, micro_batch):
                plant = break_forward if plan.fault[3] == "forward" else break_backward
                handle = self._plant(plant, self.model.get_submodule(plan.fault[2]))
            loss = self._loss(step) / plan.micro_batches
            if plan.update == "in backward":
                self._step_in_backward()
            self.scaler.scale(loss).backward()
            total = total + loss.detach()
            if handle:
                handle.remove()
        return total

    @staticmethod
    def _plant(plant, module):
        handle = plant(module)
        if plant is break_forward:  # As if in the module itself, and so before gradwatch's hook.
            module._forward_hooks.move_to_end(handle.id, last=False)
        return handle

    def _step_in_backward(self):
        def update(parameter):
            self.squares.append(parameter.grad.double().square().sum())
            self.each[parameter].step()
            parameter.grad = None

        for parameter in self.model.parameters():
            if not nn.parameter.is_lazy(parameter) and parameter not in self.each:
                self.each[parameter] = torch.optim.SGD([parameter], lr=0.02)
                parameter.register_post_accumulate_grad_hook(update)

    def _vote(self, step):
        """Returns whether the gradients are finite."""
        loss = self._passes(step)
        gradients = [p.grad for p in self.state().values() if p.grad is not None]
        squares, self.squares = [*self.squares, *(g.double().square().sum() for g in gradients)], []
        true = float(sum(squares).sqrt()) / self.scaler.get_scale()
        if self.watch:
            self.norms[step] = float((self.guard or self.watch).step(loss, step).grad_norm), true
        return true < torch.inf

    def _step(self, step):
        update = self.plan.update
        if update == "closure":
            self.optimizer.step(torch.enable_grad()(lambda: self._vote(step)))
        elif update == "guard":
            if self._vote(step) and not self.guard:
                self.optimizer.step()
        else:
            self._vote(step)
            if update != "in backward":
                self.scaler.step(self.optimizer)
                self.scaler.update()
        self.model.zero_grad()
