"""A small language model whose batches, or whose optimizer, can be made to cause a spike."""

import copy
from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from foresight_models import TEXT, WIDTH, Layer

PADDED, PACKED, IGNORED = 128, 256, -100  # The tokens in a row, and padding's label.
_BYTES = torch.tensor(list(TEXT.encode())) % 128


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.tokens, self.places = nn.Embedding(128, WIDTH), nn.Embedding(PACKED, WIDTH)
        self.blocks = nn.ModuleList(Layer(mixture=False) for _ in range(2))
        self.norm, self.head = nn.LayerNorm(WIDTH), nn.Linear(WIDTH, 128)

    def forward(self, ids: Tensor) -> Tensor:
        x = self.tokens(ids) + self.places(torch.arange(ids.shape[1]))
        for block in self.blocks:
            x = block(x)
        logits: Tensor = self.head(self.norm(x))
        return logits


def _text(length: int) -> Tensor:
    start = int(torch.randint(len(_BYTES) - length, ()))
    return _BYTES[start : start + length]


def draw(rows: int, packed: bool) -> tuple[Tensor, Tensor]:
    """The tokens, and each row's length. A packed row is full of documents, with a 0 after each."""
    if not packed:
        lengths = torch.randint(PADDED // 8, PADDED + 1, (rows,))
        return torch.stack([_text(PADDED + 1) for _ in range(rows)]), lengths
    end = torch.zeros(1, dtype=torch.long)
    sizes = torch.randint(PACKED // 4, PACKED, (rows, 4)).tolist()
    documents = (torch.cat([part for size in row for part in (_text(size), end)]) for row in sizes)
    return torch.stack([each[: PACKED + 1] for each in documents]), torch.full((rows,), PACKED)


def spoil(tokens: Tensor, lengths: Tensor, row: int, packed: bool) -> None:
    """Repeats one to three bytes, as scraped text does. In a packed row, one document does."""
    length = tokens.shape[1] - 1
    pattern = torch.randint(1, 128, (int(torch.randint(1, 4, ())),)).repeat(length + 1)
    start = int(torch.randint(length // 8, ())) if packed else 0
    tokens[row, start:], lengths[row] = pattern[: length + 1 - start], length


class Training:
    def __init__(self, seed: int) -> None:
        torch.manual_seed(seed)
        self.model, self._copy = Model(), Model()
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 3e-3, betas=(0.9, 0.95))

    def _loss(self, model: nn.Module, tokens: Tensor, lengths: Tensor) -> Tensor:
        is_padding = torch.arange(tokens.shape[1] - 1) >= lengths[:, None]
        labels = tokens[:, 1:].masked_fill(is_padding, IGNORED)
        return F.cross_entropy(model(tokens[:, :-1]).flatten(0, 1), labels.flatten())

    def norm(self, tokens: Tensor, lengths: Tensor) -> float:
        """Of these rows' gradient, in a copy of the model, which no Watch sees."""
        self._copy.load_state_dict(self.model.state_dict())
        loss = self._loss(self._copy, tokens, lengths)
        return float(nn.utils.get_total_norm(torch.autograd.grad(loss, [*self._copy.parameters()])))

    def step(self, tokens: Tensor, lengths: Tensor, read: Callable[[Tensor], object] = id) -> None:
        loss = self._loss(self.model, tokens, lengths)
        loss.backward()
        read(loss)
        nn.utils.clip_grad_norm_(self.model.parameters(), 1.0)
        self.optimizer.step()
        self.optimizer.zero_grad()

    def set_rate(self, rate: float) -> None:
        self.optimizer.param_groups[0]["lr"] = rate

    def upset(self) -> None:
        """The next update is too large: the rate leaps, or one part's momentum does."""
        if torch.rand(()) < 0.5:
            return self.set_rate(0.01 * 8 ** float(torch.rand(())))
        parts = [self.model.tokens, *self.model.blocks, self.model.head]
        part = parts[int(torch.randint(len(parts), ()))]
        for weight in part.parameters():
            self.optimizer.state[weight]["exp_avg"].mul_(1e4)

    def save(self) -> Callable[[], None]:
        """Returns what puts the weights and the optimizer back."""
        weights, state = copy.deepcopy((self.model.state_dict(), self.optimizer.state_dict()))

        def restore() -> None:
            self.model.load_state_dict(weights)
            self.optimizer.load_state_dict(copy.deepcopy(state))

        return restore
