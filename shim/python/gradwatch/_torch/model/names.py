"""A model's modules under the names that its author gave them, and which of them are blocks."""

import collections
import dataclasses
import difflib
import fnmatch
from collections.abc import Iterable, Iterator, Sequence

from torch import nn

from gradwatch._log import warn
from gradwatch._torch import private

_WITHOUT_FORWARD = (nn.ModuleList, nn.ModuleDict, nn.ParameterList, nn.ParameterDict)


@dataclasses.dataclass
class Branch:
    """A module, with the wrappers around it (DDP, FSDP, torch.compile, checkpointing)."""

    name: str
    layers: list[nn.Module]  # From the outermost wrapper to the module itself.
    children: list["Branch"]
    has_paths: bool = False  # Its parameters' keys are Keras's, as "model/layer/kernel".

    @property
    def callable(self) -> bool:
        return not isinstance(self.layers[-1], _WITHOUT_FORWARD)

    def walk(self) -> Iterator["Branch"]:
        yield self
        for child in self.children:
            yield from child.walk()


def join(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def _wrapped_by(module: nn.Module) -> nn.Module | None:
    if isinstance(module, (nn.parallel.DistributedDataParallel, nn.DataParallel)):
        inner: nn.Module = module.module
        return inner
    children = dict(module.named_children())
    keys = (*private.WRAPPED, private.ONLY_CHILD) if len(children) == 1 else private.WRAPPED
    return next((children[key] for key in keys if key in children), None)


def _children_of(module: nn.Module) -> list[tuple[str, nn.Module]]:
    """Keras keeps its layers in lists, and each holds the weights of all that are inside it."""
    children = dict(module.named_children())
    if not hasattr(type(module), private.KERAS_LAYERS):
        return list(children.items())
    layers = getattr(module, private.KERAS_LAYERS)(include_self=False, recursive=False)
    weights = (
        [("", children.pop(private.KERAS_WEIGHTS))] if private.KERAS_WEIGHTS in children else []
    )
    others = [each for each in children.items() if not hasattr(each[1], private.KERAS_LAYERS)]
    return [*((each.name, each) for each in layers), *others, *weights]


def tree(module: nn.Module, name: str = "", seen: set[int] | None = None) -> Branch:
    """A shared module appears once, under its first name."""
    seen = set() if seen is None else seen
    layers = [module]
    while (inner := _wrapped_by(layers[-1])) is not None:
        layers.append(inner)
    seen.update(map(id, layers))
    children = [
        tree(child, join(name, key), seen)
        for key, child in _children_of(layers[-1])
        if id(child) not in seen
    ]
    for child in children:
        child.has_paths = child.name == name
    return Branch(name, layers, children)


def modules_of(roots: Sequence[Branch]) -> list[nn.Module]:
    return [layer for root in roots for branch in root.walk() for layer in branch.layers]


def names_by_id(roots: Sequence[Branch]) -> dict[int, str]:
    return {id(layer): each.name for root in roots for each in root.walk() for layer in each.layers}


def _sort_of(branch: Branch) -> str:
    """By name, since FSDP gives each module a class of its own."""
    return type(branch.layers[-1]).__name__


def _is_repeated(branch: Branch) -> bool:
    module = branch.layers[-1]
    if not branch.children or not isinstance(module, (nn.ModuleList, nn.Sequential, nn.ModuleDict)):
        return False
    if isinstance(module, nn.ModuleList) or (
        all(key.isdigit() for key, _ in module.named_children())
        and (isinstance(module, nn.ModuleDict))
    ):
        return True
    most = max(collections.Counter(map(_sort_of, branch.children)).values())
    return most >= 2 and 2 * most >= len(branch.children)


def _size(branch: Branch) -> int:
    """In layers, since a wrapper may have flattened the parameters."""
    return sum(not each.children for each in branch.walk())


def blocks(branch: Branch, whole: int | None = None) -> Iterator[Branch]:
    """The members of the outermost repeated containers, and the modules outside those.

    A third of the `whole` model would say little as an origin, so its parts are taken.
    """
    repeated = _is_repeated(branch)
    has_models = whole is None and isinstance(branch.layers[-1], nn.ModuleDict) and not repeated
    whole = whole or _size(branch)
    sorts = collections.Counter(map(_sort_of, branch.children))
    for child in branch.children:
        size = _size(child)
        total = size if has_models and child.callable else whole
        # As in Sequential(stem, Sequential(*layers), head), whose stem and head are alike.
        is_odd_list = len(sorts) > 1 and sorts[_sort_of(child)] == 1 and _is_repeated(child)
        is_member = repeated and not is_odd_list
        is_large = len(child.children) > 1 and (size == total if is_member else 3 * size >= total)
        if (
            not child.callable
            or is_large
            or (not repeated and any(map(_is_repeated, child.walk())))
        ):
            yield from blocks(child, total)
        else:
            yield child


def last_block(observed: Sequence[Branch]) -> Branch | None:
    """The last of the sort of module that makes up most of the model."""
    sorts = collections.defaultdict(list)
    for each in observed:
        is_numbered = each.name.rpartition(".")[2].isdigit()
        has_weights = bool(each.children or private.parameter_table(each.layers[-1]))
        sorts[is_numbered and has_weights, _sort_of(each)].append(each)
    best = max(
        reversed(sorts), key=lambda sort: (sort[0], sum(map(_size, sorts[sort]))), default=None
    )
    return None if best is None else sorts[best][-1]


def matches(name: str, globs: Iterable[str]) -> bool:
    return any(name == glob or fnmatch.fnmatchcase(name, glob) for glob in globs)


def warn_if_unmatched(argument: str, globs: Iterable[str], names: Sequence[str]) -> None:
    for glob in globs:
        if not any(matches(name, [glob]) for name in names):
            near = difflib.get_close_matches(glob, names, n=3, cutoff=0)
            hint = f"; near names: {', '.join(near)}" if near else ""
            warn(f"{glob!r} in {argument}= matches nothing{hint}")


def select(roots: Sequence[Branch], activations: str | Sequence[str]) -> list[Branch]:
    """The modules whose outputs are observed."""
    if activations == "none":
        return []
    if activations == "blocks":
        return [block for root in roots for block in list(blocks(root)) or [root] if block.callable]
    branches = [
        branch
        for root in roots
        for branch in root.walk()
        if branch.callable and (branch is not root or not root.children)
    ]
    if activations == "all":
        return branches
    warn_if_unmatched("activations", activations, [branch.name for branch in branches])
    return [branch for branch in branches if matches(branch.name, activations)]
