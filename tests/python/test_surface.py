"""What programs are written against, what type checkers are told, and what the README shows."""

import ast
import re
import shlex

import pytest
import torch

import autotrainer
from autotrainer import _core
from autotrainer._base._native import native
from support import ROOT, conv_net, image_loader, plain_step, run
from surface import surface

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def test_the_public_surface_is_the_frozen_one():
    """A release may add lines, and keyword arguments to them. It may take nothing away.
    To record an addition: python tests/surface.py > tests/fixtures/surface.txt"""
    assert surface() == (ROOT / "tests/fixtures/surface.txt").read_text().splitlines()


def declared(body):
    for node in body:
        if isinstance(node, ast.AnnAssign):
            yield node.target.id, None
        elif isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name, node if isinstance(node, ast.ClassDef) else None


@pytest.mark.parametrize("module", [_core, native], ids=["_core", "_torch"])
def test_the_stubs_declare_only_what_is_bound(module):
    stub = ROOT / f"python/{module.__name__.replace('.', '/')}.pyi"
    missing = []
    for name, kind in declared(ast.parse(stub.read_text()).body):
        if hasattr(module, name):
            inner = declared(kind.body if kind else ())
            missing += [f"{name}.{m}" for m, _ in inner if not hasattr(getattr(module, name), m)]
        elif not (name.startswith("_") or name == "Params"):  # Those are the stub's own types.
            missing.append(name)
    assert missing == []


def snippets(language):
    return re.findall(f"```{language}\n(.*?)```", PAGES[0].read_text(), re.S)


def test_the_readmes_python(no_compiler):
    model, loader = conv_net(), image_loader()
    names = {"model": model, "loader": loader, "optimizer": torch.optim.AdamW(model.parameters())}
    (snippet,) = snippets("python")
    exec(snippet, names)
    losses = [
        plain_step(names["model"], names["optimizer"], *b)
        for _ in range(9)
        for b in names["loader"]
    ]
    assert sum(losses[-4:]) < sum(losses[:4])
    assert autotrainer.last_report().trials


def test_the_readmes_commands():
    """The last one is the command that runs this test."""
    headline, snippet = snippets("sh")
    assert headline.startswith("autotrainer run --tune ")  # The demo runs this on an example.
    demo, test = (shlex.split(line, comments=True) for line in snippet.splitlines())
    assert test == ["scripts/test"]
    output = run(*demo, cwd=ROOT, check=True).stdout
    accuracies = [float(value) for value in re.findall(r" s, test accuracy ([\d.]+)", output)]
    assert len(accuracies) == 4  # Stock and prepared, in each language.
    assert min(accuracies) > 0.95
    assert max(accuracies) - min(accuracies) < 0.025
    assert output.count("4600 steps in ") == 2


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_lead_somewhere(page):
    broken = []
    for target, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        path = page.parent / target if target else page
        if not path.exists() or (anchor and anchor not in anchors(path)):
            broken.append(f"{target}#{anchor}")
    assert broken == []
