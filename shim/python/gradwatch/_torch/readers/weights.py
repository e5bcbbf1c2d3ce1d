"""Reads the parameters, and their optimizer state."""

from torch import Tensor, nn

from gradwatch._core import Kind, Read
from gradwatch._torch.model import names
from gradwatch._torch.model.devices import CPU
from gradwatch._torch.model.layout import Placement
from gradwatch._torch.model.pieces import Piece
from gradwatch._torch.model.tensors import lies_ready, local
from gradwatch._torch.readers.reader import Reader
from gradwatch._torch.vote.tally import calls_for_weights

_SPARE_ROWS = 64  # For one parameter's optimizer state.
# Each call of these uses every element of their weights.
_DENSE = (nn.Linear, nn.Conv1d, nn.Conv2d, nn.Conv3d, nn.LayerNorm, nn.RMSNorm, nn.GroupNorm)


class Weights(Reader):
    what = "weights"

    def start(self) -> None:
        self._all: dict[int, Piece] = {}

    def place(self) -> None:
        layers = (each for each in names.modules_of(self.job.find_roots()) if type(each) in _DENSE)
        dense = {id(each) for layer in layers for each in layer.parameters(recurse=False)}
        self._all = {
            self.rank.id_of(
                Kind.param,
                piece.name,
                where,
                not piece.parameter.requires_grad,
                id(piece.parameter) in dense,
            ): piece
            for piece, where in self.job.reported
        }
        # The weights to read on a bad step. For weights on a GPU, the GPU decides whether to read
        # them, at no cost to the host.
        self._if_bad: dict[int, Piece] = {}
        self._host_decides = self.job.device == CPU
        for param_id, piece in self._all.items():
            value = piece.value()
            at_home = value is None or value.device == self.job.device
            if (value is None or lies_ready(value)) and (at_home or piece.parameter.requires_grad):
                self._if_bad[param_id] = piece
                # A job that offloads its weights is about to wait for the device, to update them.
                self._host_decides |= not at_home

    def _stage(self, pieces: dict[int, Piece]) -> None:
        self.rank.stage(list(pieces), [piece.value() for piece in pieces.values()])

    def before_vote(self) -> None:
        if self.rank.at_vote(Kind.param) is Read.yes:
            self._stage(self._all)

    def after_vote(self, tally: Tensor) -> None:
        is_open = self._all and self.rank.at_vote(Kind.param) is Read.if_step_is_bad
        if is_open and (not self._host_decides or calls_for_weights(tally)):
            self._stage(self._if_bad)

    def add_saved(self, tensors: dict[int, Tensor | None]) -> None:
        tensors |= {param_id: piece.value() for param_id, piece in self._all.items()}

    def before_close(self) -> None:
        self._stage(self._all if self.job.options.every[Kind.param] else {})


class OptimizerState(Reader):
    """What has no room in one step is read in the next ones."""

    what = "optimizers' states"

    def start(self) -> None:
        self._left: list[tuple[Piece, Placement]] = []
        self._wanted = self._left

    def place(self) -> None:
        self.start()

    def begin_step(self) -> None:
        self._wanted = self._left

    def before_vote(self, due: bool = False) -> None:
        due = due or self.rank.at_vote(Kind.optimizer_state) is Read.yes
        wanted, self._left = self._wanted or (self.job.reported if due else []), []
        seen: set[int] = set()
        for number, (piece, where) in enumerate(wanted):
            if self.rank.room() < len(self.job.reported) + _SPARE_ROWS:
                self._left = wanted[number:]
                break
            for state_id, state in self._state_of(piece, where, seen):
                if getattr(state, "is_paged", False):  # bitsandbytes'.
                    self.rank.skip(state_id, "it is paged, and reading it would move it")
                else:
                    self.rank.stage([state_id], [state])

    def _state_of(self, piece: Piece, where: Placement, seen: set[int]) -> list[tuple[int, Tensor]]:
        if id(piece.parameter) in seen:
            return []  # FSDP1's flat parameter: its state goes by its first piece's name.
        seen.add(id(piece.parameter))
        found, value = [], piece.value()
        for key, state in self.job.updates.state_of(piece.parameter).items():
            # State of another shape (a factored moment, a shard of its own) is no copy.
            part = state if type(state) is Tensor else local(state)
            same = value is not None and part.shape == value.shape
            own = where if same else Placement(self.job.number, scattered=True)
            found.append((self.rank.id_of(Kind.optimizer_state, f"{piece.name}.{key}", own), state))
        return found

    def add_saved(self, tensors: dict[int, Tensor | None]) -> None:
        seen: set[int] = set()
        for each in self.job.reported if self.job.options.every[Kind.optimizer_state] else ():
            found = self._state_of(*each, seen)
            tensors |= {key: state for key, state in found if not getattr(state, "is_paged", False)}

    def before_close(self) -> None:
        every = self.job.options.every
        if every[Kind.param] and every[Kind.optimizer_state]:
            self.before_vote(due=True)
