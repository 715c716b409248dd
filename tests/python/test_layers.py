"""The order of the layers in both languages, and the boundary of what is installed."""

import ast
import graphlib
import re

import pytest

from support import ROOT, run

PACKAGE = ROOT / "python/autotrainer"
HEADERS = ROOT / "include/autotrainer"
CPP_ORDER = [
    *("base", "system", "plan", "launch", "search", "monitor", "recipe", "run", "image"),
    *("kernels", "device", "data", "parallel", "speed", "train", "autotrainer.h"),
]
# A public module comes after the packages that it needs.
PYTHON_ORDER = [
    *("_core", "_torch", "_base", "__init__", "preempt", "_study", "_adapters", "_model"),
    *("_parallel", "_data", "sanity", "_loop", "metrics", "_speed", "_workloads", "_recipes"),
    *("_runs", "lightning", "huggingface", "_cli", "__main__"),
]


def includes_of(path):
    return re.findall(r'#include "(?:autotrainer/)?(.*?)"', path.read_text())


def cpp_files():
    for root in (ROOT / "src", HEADERS):
        for path in (*root.rglob("*.h"), *root.rglob("*.cpp")):
            yield path.relative_to(root).parts[0], path


def test_a_cpp_folder_includes_only_those_before_it():
    wrong = [
        f"{path} includes {header}"
        for folder, path in cpp_files()
        for header in includes_of(path)
        if CPP_ORDER.index(header.split("/")[0]) > CPP_ORDER.index(folder)
    ]
    assert wrong == []


def test_the_folders_before_kernels_need_no_torch():
    early = CPP_ORDER[: CPP_ORDER.index("kernels")]
    texts = {path: path.read_text() for folder, path in cpp_files() if folder in early}
    assert [path for path in texts if re.search(r"#include <(ATen|c10|torch)/", texts[path])] == []


def test_the_installed_headers_are_those_that_the_umbrella_and_the_docs_offer():
    waiting = ["autotrainer.h", *re.findall(r"`(\w+/\w+\.h)`", (ROOT / "docs/cpp.md").read_text())]
    reached = set()
    while waiting:
        if (header := HEADERS / waiting.pop()) not in reached:
            reached.add(header)
            waiting += includes_of(header)  # This fails if it is a private header.
    assert reached == set(HEADERS.rglob("*.h"))


@pytest.mark.parametrize(
    ("library", "public", "private"),
    [("autotrainer_core", "detect_job", "ParityCheck"), ("autotrainer", "prepare", "ShardUnit")],
)
def test_private_symbols_are_hidden(library, public, private):
    path = ROOT / f"build/dev/src/lib{library}.so"
    assert f"autotrainer::{private}" in run("nm", "-C", path, check=True).stdout
    exported = run("nm", "-CD", "--defined-only", path, check=True).stdout
    assert f"autotrainer::{public}(" in exported
    assert f"autotrainer::{private}" not in exported


def module_at(name):
    """Return the module of ours that a dotted name is, or is defined in."""
    parts = name.split(".")[1:]
    while parts and not any(PACKAGE.joinpath(*parts[:-1]).glob(f"{parts[-1]}.py*")):
        parts.pop()
    return ".".join(parts) or "__init__"


def imports_of(path):
    """Yield the modules of ours that a file imports, inside its functions too."""
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{path} has a relative import"
            prefix = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (prefix + alias.name for alias in node.names)
            yield from (module_at(name) for name in names if name.split(".")[0] == "autotrainer")


def python_imports():
    modules = {
        ".".join(p.relative_to(PACKAGE).with_suffix("").parts): p for p in PACKAGE.rglob("*.py")
    }
    return {name: set(imports_of(path)) for name, path in modules.items()}


def test_a_python_package_imports_only_those_before_it():
    def place(module):
        return PYTHON_ORDER.index(module.split(".")[0])

    graph = python_imports()
    assert [f"{a} imports {b}" for a in graph for b in graph[a] if place(b) > place(a)] == []


def test_python_has_no_import_cycle():
    graph = python_imports()
    assert set(graphlib.TopologicalSorter(graph).static_order()) >= set(graph)


def test_python_folders_are_small_and_import_nothing_by_themselves():
    for marker in PACKAGE.rglob("__init__.py"):
        assert len({path.stem for path in marker.parent.glob("*.py*")}) <= 15, marker.parent
        assert marker.parent == PACKAGE or not marker.read_text()


def test_every_source_file_opens_by_saying_what_it_is_for():
    sources = [path for _, path in cpp_files()] + list((ROOT / "bindings").glob("*.[ch]*"))
    silent = [p for p in sources if not re.search(r"^//", p.read_text().split("\n}")[0], re.M)]
    texts = {path: path.read_text() for path in PACKAGE.rglob("*.py")}
    silent += [path for path, text in texts.items() if text and not text.startswith('"""')]
    assert silent == []
