"""What a trainer's methods are to gradwatch. `attach()` and `--attach` apply the same Spec."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from gradwatch._torch.patches import Action, Call
from gradwatch._torch.trainers.follower import Follower

# Each gets the trainer and a call of its method that has returned, and gives a path or None.
Paths = Mapping[str, Callable[[Any, Call], Any]]


@dataclasses.dataclass(frozen=True)
class Spec:
    """A method is a path from the trainer, in which `*` is each item of a list.

    A release of the trainer may lack some of them.
    """

    uses: Sequence[str] = ()  # The first of these after the last backward pass ends the step.
    steps: Sequence[str] = ()  # After a stop, these raise SystemExit(93).
    pauses: Sequence[str] = ()  # However long these take, it is no stall.
    saves: Paths = dataclasses.field(default_factory=dict)
    loads: Paths = dataclasses.field(default_factory=dict)
    all_ranks_save: bool = True  # So they can agree not to.

    def apply(self, follower: Follower, trainer: Any) -> None:
        """Until the Watch is closed. It does not keep the trainer alive."""
        proxy, session = weakref.proxy(trainer), follower.session

        def patch(method: str, before: Action | None = None, after: Action | None = None) -> None:
            *path, name = method.split(".")
            for owner in _owners(trainer, path):
                if hasattr(owner, name):
                    follower.patch(owner, name, before, after)

        def before_save(call: Call) -> None:
            follower.may_save(all_ranks=self.all_ranks_save)
            follower.exit_if_stopped()

        def tell(
            receive: Callable[[Any], None], find: Callable[[Any, Call], Any], call: Call
        ) -> None:
            if path := find(proxy, call):
                receive(path)

        for method in self.uses:
            patch(method, lambda call: session.loop.used())
        for method in self.steps:
            patch(method, after=lambda call: follower.exit_if_stopped())
        for method, find in self.saves.items():
            patch(method, before_save, functools.partial(tell, follower.watch.checkpoint, find))
        for method, find in self.loads.items():
            patch(method, after=functools.partial(tell, follower.note_loaded, find))
        for method in self.pauses:
            patch(method, lambda call: call.contexts.enter_context(session.paused()))


def _owners(root: Any, path: list[str]) -> Iterator[Any]:
    if not path:
        yield root
        return
    for each in root if path[0] == "*" else [getattr(root, path[0], None)]:
        yield from _owners(each, path[1:])
