"""A good and a bad step that reach all of gradwatch's kernels, and few of PyTorch's."""

import math
import sys

import torch

import gradwatch

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def values(dtype, *shape):
    return torch.randn(shape).to(dtype).to(sys.argv[1])


model = torch.nn.ParameterList(values(dtype, n) for dtype in DTYPES for n in (0, 1, 1001, 150_001))
for parameter in model:
    parameter.grad = values(parameter.dtype, len(parameter))


class Idle(torch.optim.Optimizer):
    """It has Adam's state, and runs no kernel."""

    def step(self):
        pass


optimizer = Idle(model.parameters(), {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8})
for parameter in model:
    moment = torch.rand(len(parameter)).to(parameter)
    optimizer.state[parameter].update(step=1, exp_avg=parameter.grad, exp_avg_sq=moment)

with gradwatch.Watch(model, histogram_every=1, every={"update": 1}) as watch:
    for bad in (False, True):
        for dtype in DTYPES:
            x = values(dtype, 300, 336)
            if bad:
                x[-1, :1].copy_(torch.tensor([math.nan], dtype=dtype))
                model[3].grad[-1:].copy_(torch.tensor([math.inf]))
            for number, view in enumerate([x, x.t(), x[:, :333], x[:, ::2], x.flatten()[1:]]):
                watch.probe(f"{dtype} {number}", view)
        assert bool(watch.step().overflow) == bad
        if not bad:
            optimizer.step()
