"""Imports and includes run one way: each part may use only those before it."""

import ast
import graphlib
import re

import pytest

from harness import ROOT

SHARED = ["base", "kernels", "kernels/cpu", "kernels/cuda", "proto"]
SHIM = ["include/gradwatch", "send", "step", "api", "python"]
DAEMON = [
    "merge",
    "incidents",
    "rules",
    "store",
    "archive",
    "replay",
    "views",
    "live",
    "ingest",
    "push",
    "serve",
    "cli",
]
# The package's folders and files.
PYTHON = [
    *("_core", "_log", "_record", "_releases"),
    *("_torch.private", "_torch.patches", "_torch.loop", "_torch.model", "_summary", "_options"),
    *("_torch.vote", "_result", "_torch.readers", "_torch.rerun", "_rank", "_watch", "_guard"),
    *("_stored", "_torch.trainers", "deepspeed", "accelerate", "lightning", "megatron"),
    *("transformers", "_torch.attach", "doctor", "__init__"),
]
PACKAGE = ROOT / "shim/python/gradwatch"


def includes():
    files = [
        file
        for top in ("base", "kernels", "proto", "shim", "daemon")
        for file in (ROOT / top).rglob("*")
        if file.suffix in (".h", ".cc", ".cu", ".cuh")
    ]
    pattern = r'^#include "((?:base|kernels|proto|shim|daemon)/.+)"'
    return {
        str(file.relative_to(ROOT)): re.findall(pattern, file.read_text(), re.MULTILINE)
        for file in files
    }


def imports():
    """Also those inside functions, and those for type checking."""
    modules = {
        ".".join(file.relative_to(PACKAGE).with_suffix("").parts): file
        for file in [*PACKAGE.rglob("*.py"), PACKAGE / "_core.pyi"]
    }
    graph = {}
    for name, file in modules.items():
        graph[name] = set()
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("gradwatch"):
                for alias in node.names:
                    path = f"{node.module}.{alias.name}".removeprefix("gradwatch.")
                    graph[name].add(path if path in modules else path.rpartition(".")[0])
    return graph


def test_cpp_folders_include_only_those_before_them():
    orders = [SHARED + [f"shim/{f}" for f in SHIM], SHARED + [f"daemon/{f}" for f in DAEMON]]
    wrong = []
    for file, headers in includes().items():
        folder = file.rpartition("/")[0]
        order = next(order for order in orders if folder in order)
        allowed = order[: order.index(folder) + 1]
        wrong += [(file, each) for each in headers if each.rpartition("/")[0] not in allowed]
    assert wrong == []


def test_python_folders_import_only_those_before_them():
    def level(module):
        (found,) = [i for i, each in enumerate(PYTHON) if f"{module}.".startswith(f"{each}.")]
        return found

    graph = {name: used - {""} for name, used in imports().items() if used - {""}}
    assert "_torch.vote.vote" in graph["_rank.session"]
    assert [(a, b) for a, used in graph.items() for b in used if level(b) > level(a)] == []


def files_with(pattern):
    """Python files of the package, by their names."""
    return {
        file.name for file in PACKAGE.rglob("*.py") if re.search(pattern, file.read_text(), re.M)
    }


def test_one_file_patches():
    changes = r"register_(forward|optimizer_step)_\w*hook|setattr\((owner|module|torch|nn)\b"
    assert files_with(changes + r"|^\s+(torch|nn|dist|sys|shutil)\.[\w.]+ = ") == {"patches.py"}


def test_one_file_names_what_is_private_to_pytorch():
    """Ruff finds private attributes. Of names in strings, three files have other frameworks'."""
    imported = r"(import|from) torch[\w.]*\._[a-zA-Z]|from torch\S* import .*\b_[a-zA-Z]"
    assert files_with(imported) == {"private.py"}
    in_strings = files_with(r"(attr|attrgetter|methodcaller)\(([\w.]+, )?\"_[a-zA-Z]")
    assert in_strings - {"private.py"} == {"deepspeed.py", "pieces.py", "lightning_saves.py"}


def test_the_loop_has_no_pytorch_in_it():
    assert "loop.py" not in files_with("import torch|from torch")
    assert imports()["_torch.loop"] == {"_core"}


@pytest.mark.parametrize("graph", [includes, imports])
def test_there_is_no_cycle(graph):
    assert len(list(graphlib.TopologicalSorter(graph()).static_order())) > 30


def test_cpp_imports_no_python_but_pytorch():
    sources = "".join(file.read_text() for file in (ROOT / "shim/python").glob("*.cc"))
    assert re.findall(r"import_\((.*?)\)", sources) == ['"torch"']


def functions_in(text):
    """Those that are declared at the left margin."""
    return set(re.findall(r"^\w[^(=\n/]*[ &*](\w+)\(", text, re.MULTILINE))


def test_no_private_function_overloads_one_that_only_its_neighbours_see():
    """A folder is compiled as one unit, in which a call could then silently choose the other."""
    graph, wrong = includes(), []
    texts = {file: (ROOT / file).read_text() for file in graph}

    def seen_by(files):
        found = set(files)
        while more := {header for file in found for header in graph.get(file, ())} - found:
            found |= more
        return found & texts.keys()

    sources = [file for file in graph if re.match(r"(daemon|shim/s\w+)/.*\.cc", file)]
    for file in sources:
        blocks = re.findall(r"^namespace \{$(.*?)^\}  // namespace$", texts[file], re.M | re.S)
        unit = [each for each in sources if each.rpartition("/")[0] == file.rpartition("/")[0]]
        for other in seen_by(unit) - seen_by([file]):
            shared = functions_in("".join(blocks)) & functions_in(texts[other])
            wrong += [(file, name, other) for name in shared]
    assert len(sources) > 50 and wrong == []
