"""Reads modules' buffers, which a forward pass can ruin even if its update is skipped."""

from torch import Tensor, nn

from gradwatch._core import Kind, Read
from gradwatch._torch import private
from gradwatch._torch.model import devices, names
from gradwatch._torch.model.tensors import lies_ready
from gradwatch._torch.readers.reader import Reader
from gradwatch._torch.vote.tally import calls_for_weights


class Buffers(Reader):
    """A module may assign a new tensor to a buffer at any time, so they are held by name."""

    what = "buffers"

    def start(self) -> None:
        self._found: dict[int, tuple[nn.Module, str]] = {}
        self._is_read = False  # In this step.
        self._modules: list[tuple[str, nn.Module]] = []

    def place(self) -> None:
        self._modules = [
            (each.name, each.layers[-1]) for root in self.job.find_roots() for each in root.walk()
        ]

    def before_vote(self) -> None:
        # A dropped pass may have ruined a buffer, and no bad step would show it.
        dropped, read = self.job.loop.leave_out_dropped(), self.rank.at_vote(Kind.buffer)
        self._is_read = read is Read.yes or (dropped and read is not Read.no)
        if self._is_read:
            self._stage()

    def after_vote(self, tally: Tensor) -> None:
        """Stages only buffers that cost the host nothing if the device finds them not needed."""
        device = self.job.device
        if (
            self._found
            and not self._is_read
            and (device != devices.CPU or calls_for_weights(tally))
        ):
            ready = [
                v if v is not None and v.device == device and lies_ready(v) else None
                for v in self._values()
            ]
            self.rank.stage(list(self._found), ready)

    def before_close(self) -> None:
        if any(key not in private.unsaved_buffers(module) for module, key in self._found.values()):
            self._stage()

    def _stage(self) -> None:
        self._found = {
            self.rank.id_of(Kind.buffer, name): (module, key)
            for prefix, module in self._modules
            for key, buffer in private.buffer_table(module).items()
            if _has_values(buffer) and self.job.options.reports(name := names.join(prefix, key))
        }
        self.rank.stage(list(self._found), self._values())

    def _values(self) -> list[Tensor | None]:
        return [private.buffer_table(module).get(key) for module, key in self._found.values()]


def _has_values(buffer: Tensor | None) -> bool:
    return buffer is not None and not nn.parameter.is_lazy(buffer) and buffer.is_floating_point()
