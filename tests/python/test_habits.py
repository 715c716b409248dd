"""The habit matrix, and torch's own table of optimizer inputs. Every cell must end as stock does.
Each runs in a program of its own, since pytest's process has threads and cannot fork safely."""

import json

import pytest

from autotrainer._base._native import native
from habits.catalogue import all_habits
from habits.matrix import TECHNIQUES
from support import NEEDS_A_GPU, ROOT, python

GROUPS = {
    "loaders": [key for key, row in TECHNIQUES.items() if row["serves"] == "loader"],
    "compile": ["compile"],
}
GROUPS["the others"] = [key for key in TECHNIQUES if all(key not in g for g in GROUPS.values())]


def test_the_catalogue_is_broad():
    assert len(all_habits()) >= 60
    assert sum(habit.on_ranks for habit in all_habits().values()) >= 30


@pytest.mark.parametrize("keys", GROUPS.values(), ids=GROUPS)
def test_every_habit_ends_as_in_stock_pytorch(keys):
    pattern = f"^({'|'.join(keys)})$"
    result = python("-m", "habits.matrix", "--technique", pattern, cwd=ROOT / "tests", check=True)
    counts = json.loads(result.stdout.splitlines()[-1])
    absent = NEEDS_A_GPU | (set() if native.bernoulli_matches_torch() else {"fast_dropout"})
    for key in set(keys) - absent:
        assert counts[key]["fast"] > counts[key]["cells"] / 2, key


@pytest.mark.parametrize(("pattern", "every"), [("^(?!compile)", 1), ("compile", 8)])
def test_every_habit_ends_as_in_stock_while_enable_switches_techniques(pattern, every):
    options = "--live", "--technique", pattern, "--every", every
    result = python("-m", "habits.matrix", *options, cwd=ROOT / "tests", check=True)
    counts = json.loads(result.stdout.splitlines()[-1])
    absent = NEEDS_A_GPU | (set() if native.bernoulli_matches_torch() else {"fast_dropout"})
    for key in set(counts) - absent:
        assert counts[key]["fast"] > counts[key]["cells"] / 3, key


def test_every_optimizer_equals_stock_on_optimizerinfo():
    result = json.loads(python(ROOT / "tests/optimizer_tables.py", check=True).stdout)
    assert result["differences"] == {}
    assert all(result["served"][name] >= 10 for name in ("SGD", "Adam", "AdamW", "Adagrad"))
    assert result["raised"]["errors"] > 0
