"""Now and then, reads the model's inputs, by which ranks that draw the same batches are known."""

import itertools

import torch
import torch.distributed as dist
from torch import Tensor

from gradwatch._core import Kind
from gradwatch._torch import private
from gradwatch._torch.model import names
from gradwatch._torch.model.layout import Placement
from gradwatch._torch.model.tensors import leaves, lies_ready, unseen_by_job
from gradwatch._torch.readers.reader import Job, Reader

_MOST_INPUTS = 16
# Only their bits are read.
_AS_FLOATS = {torch.int64: torch.float64, torch.int32: torch.float32, torch.int16: torch.float16}
_AS_FLOATS |= dict.fromkeys((torch.int8, torch.uint8), torch.float8_e5m2)
_SPLITTING_THE_MODEL = ("tp", "tensor", "model")  # In the names of a mesh's dimensions.


def _is_dense(value: Tensor) -> bool:
    return type(value) is Tensor and value.layout == torch.strided and not value.is_nested


def _data_parallel_ranks(job: Job) -> Placement | None:
    """The ranks that are meant to draw other batches than this rank, if they are known."""
    trained = [each for each in job.placed if each[0].is_trained()]
    if under_ddp := [where for piece, where in trained if piece.ddp is not None]:
        return min(under_ddp, key=lambda where: where.copies)
    meshes = (getattr(piece.parameter, "device_mesh", None) for piece, _ in trained)
    if (mesh := next((each for each in meshes if each is not None), None)) is not None:
        modules = names.modules_of(job.find_roots())
        if mesh.get_coordinate() is None or not any(
            hasattr(m, private.FSDP2_STATE) for m in modules
        ):
            return None
        index = tuple(
            position if any(word in name.lower() for word in _SPLITTING_THE_MODEL) else slice(None)
            for name, position in zip(
                mesh.mesh_dim_names or ("",) * mesh.ndim, mesh.get_coordinate(), strict=True
            )
        )
        ranks = mesh.mesh[index].flatten().tolist()
        return Placement(min(ranks), len(ranks))
    if any(
        p.sharing.shard is not None and p.sharing.scope == dist.get_world_size() for p, _ in trained
    ):
        return Placement(0, dist.get_world_size())  # FSDP1, or ZeRO.
    copied = {Placement(at.owner, at.copies, at.data_parallel) for _, at in trained}
    return next(iter(copied)) if len(copied) == 1 and trained[0][1].data_parallel else None


class BatchMarks(Reader):
    what, sleeps = "the batches' fingerprints", True

    def start(self) -> None:
        self._id: int | None = None

    def place(self) -> None:
        found = None if self.job.alone else _data_parallel_ranks(self.job)
        self._id = None
        if found is not None and found.copies > 1:
            self._id = self.rank.id_of(Kind.batch, "input", Placement(found.owner, found.copies))

    def every_tenth_step(self, number: int) -> None:
        if self._id is not None and self.job.options.activations != "none":
            self.job.wake(self, True)

    def see_inputs(self, args: object, kwargs: object) -> None:
        self.job.wake(self, False)
        inputs = (each for _, each in leaves((args, kwargs), any_type=True) if _is_dense(each))
        with unseen_by_job():
            for each in itertools.islice(inputs, _MOST_INPUTS):
                bits = each.view(_AS_FLOATS[each.dtype]) if each.dtype in _AS_FLOATS else each
                if self._id is not None and lies_ready(bits):
                    self.rank.observe(self._id, bits)
