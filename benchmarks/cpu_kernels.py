"""All statistics of GPT-2-shaped gradients on the CPU, against a plain read and PyTorch's norm.

With --avx2, both gradwatch and PyTorch are kept to AVX2.
"""

import ctypes
import math
import os
import sys

from scoreboard import ROOT, Race, Scoreboard

AVX2 = "--avx2" in sys.argv
if AVX2:
    os.environ["ATEN_CPU_CAPABILITY"] = "avx2"

import torch  # noqa: E402

import gradwatch  # noqa: E402
from gpt import GPT  # noqa: E402
from gradwatch import _core  # noqa: E402

ROUNDS = 41

plain_read = ctypes.CDLL(str(ROOT / "build/benchmarks/libplain_read.so")).PlainRead
plain_read.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_bool]


def gradients(dtype: torch.dtype) -> list[torch.Tensor]:
    """Of a real run's size, so that some are near zero, some underflow and some round to zero."""
    with torch.device("meta"):
        shapes = [parameter.shape for parameter in GPT().parameters()]
    unit = 1e-4 * (1024 if dtype == torch.float16 else 1)  # fp16 comes with a loss scale.
    return [(torch.randn(shape) * unit).to(dtype) for shape in shapes]


def on_threads(threads: int, tensors: list[torch.Tensor]) -> object:
    torch.set_num_threads(threads)
    summaries = gradwatch.summarize(tensors)
    torch.set_num_threads(1)
    return summaries


def measure_format(board: Scoreboard, dtype: torch.dtype, threads: int) -> None:
    clean = gradients(dtype)
    bad = [torch.full_like(tensor, math.nan) for tensor in clean]
    race = Race(
        {
            "ours": lambda: gradwatch.summarize(clean),
            "norm": lambda: torch.nn.utils.get_total_norm(clean),
            "read": lambda: [plain_read(each.data_ptr(), each.nbytes, False) for each in clean],
            "prefetch": lambda: [plain_read(each.data_ptr(), each.nbytes, True) for each in clean],
            "nan": lambda: gradwatch.summarize(bad),
            "threads": lambda: on_threads(threads, clean),
        },
        ROUNDS,
    )
    name = f"{str(dtype).removeprefix('torch.')}, {_core.cpu_target()}"
    target = 1.15 if _core.cpu_target().startswith("AVX3") else 1.5
    read = min("read", "prefetch", key=race.seconds)  # Which is faster depends on the processor.
    board.note(f"{name}: milliseconds", 1e3 * race.seconds("ours"))
    board.at_most(f"{name}: time over a plain read's", race.ratio("ours", read), target)
    board.note(f"{name}: time over get_total_norm's", race.ratio("ours", "norm"))
    board.holds(f"{name}: a plain read is no slower than that", race.ratio(read, "norm") < 1.05)
    board.at_most(f"{name}: all NaN over clean", race.ratio("nan", "ours"), 3)
    board.note(f"{name}: {threads} threads over one", race.ratio("threads", "ours"))


def measure(board: Scoreboard) -> None:
    if AVX2:
        _core.limit_cpu_to_avx2()
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16, torch.float16):
        measure_format(board, dtype, threads)


if __name__ == "__main__":
    Scoreboard.run(measure)
