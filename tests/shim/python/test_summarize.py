import math
import random

import pytest
import torch

from gradwatch import summarize
from harness.oracle import assert_matches

DTYPES = [
    torch.float32,
    torch.bfloat16,
    torch.float16,
    torch.float64,
    torch.float8_e4m3fn,
    torch.float8_e5m2,
]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_random_views_match_float64(dtype):
    rng = random.Random(1)
    torch.manual_seed(1)
    for _ in range(60):
        shape = [rng.randint(1, 24) for _ in range(rng.randint(0, 4))]
        x = torch.randn(shape) * 10 ** rng.uniform(-7, 2)
        for special in (0.0, math.nan, math.inf, -math.inf):
            x = x.masked_fill(torch.rand(shape) < rng.choice([0, 0, 0.1]), special)
        x = x.to(dtype).permute(rng.sample(range(len(shape)), len(shape)))
        x = x[tuple(slice(rng.randrange(size), None, rng.randint(1, 2)) for size in x.shape)]
        x = x.expand(rng.randint(1, 2), *x.shape)
        scale = rng.choice([1.0, 1024.0, 3.0])
        view, copy = summarize([x, x.contiguous()], scale=scale)
        assert_matches(view, x, scale)
        assert view == copy


def test_absent_empty_and_zero_are_three_things():
    absent, empty, zero = summarize([None, torch.zeros(0, 3), torch.zeros(5)])
    assert absent is None
    assert (empty.count, empty.zeros, empty.abs_argmax) == (0, 0, None)
    assert (zero.count, zero.zeros, zero.abs_argmax) == (5, 5, 0)


class Subclass(torch.Tensor):
    pass


def test_unusual_tensors():
    x = torch.randn(6, 4).relu()
    z = torch.complex(x, x + 1)
    many_dims = torch.randn([2] * 10).permute(*range(9, -1, -1))
    for tensor, values in [
        (x.to_sparse(), x),
        (x.as_subclass(Subclass), x),
        (z, torch.view_as_real(z)),
        (z.conj().imag, -(x + 1)),
        (many_dims, many_dims),
        (x.to(torch.float8_e4m3fnuz), x.to(torch.float8_e4m3fnuz).float()),
    ]:
        assert_matches(summarize(tensor)[0], values)


@pytest.mark.parametrize("narrow", [torch.float16, torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_underflow_is_what_pytorch_rounds_to_zero(narrow):
    x = torch.arange(1, 1 << 15, dtype=torch.int16).view(torch.bfloat16).float()
    x = x[x < 1]
    assert summarize(x, underflow=narrow)[0].underflow == int((x.to(narrow).float() == 0).sum())


def test_bad_arguments_are_named():
    with pytest.raises(TypeError, match=r"tensors\[1\].*int64"):
        summarize([torch.ones(1), torch.arange(3)])
    with pytest.raises(ValueError, match="scale"):
        summarize([], scale=0)
    with pytest.raises(ValueError, match="underflow"):
        summarize([], underflow=torch.float32)
    freed = torch.ones(10)[5:]
    freed.untyped_storage().resize_(0)
    for tensor in (torch.ones(3, device="meta"), freed):
        with pytest.raises(TypeError, match="no elements in memory"):
            summarize([tensor])
