"""The habits that matter to ranks. With each technique, and with none, two ranks must end with the
weights of one process of stock PyTorch."""

import pytest

import autotrainer
from autotrainer import _core
from autotrainer._data._batch_source import BatchSource
from autotrainer._model._undo import Undo
from autotrainer._parallel._group import all_gather
from habits.catalogue import Script, all_habits
from habits.matrix import ROWS, keys_of
from habits.outcomes import TOLERANCES, Raised, differences, outcome_of
from support import NEEDS_A_GPU

WORLD = autotrainer.world_size()
HABITS = {name: habit for name, habit in all_habits().items() if habit.on_ranks}
# Not every processor runs bf16. Dropout is off here, as each rank draws masks for its own samples.
LEFT_OUT = {*NEEDS_A_GPU, "bf16", "fast_dropout", "fused_dropout", "threads"}
KEYS = [key for key in ROWS if key not in LEFT_OUT]
SERVED = {
    "fused_optimizer": ["sgd", "adamw"],
    "fused_adagrad": ["adagrad"],
    "one_pass_optimizer": ["nadam"],
}
STOCK = {}  # This holds the ending of each habit and optimizer in stock PyTorch.

pytestmark = pytest.mark.skipif(WORLD != 2, reason="The habits' batches are split in two.")


def uses_of(row):
    return sum(map(_core.uses_of, keys_of(row)))


def weights_after(habit, optimizer, folder, is_stock):
    with Undo():
        outcome = outcome_of(habit, Script(optimizer, folder, is_stock=is_stock, ranks=WORLD))
    return outcome if isinstance(outcome, Raised) else outcome["weights"]


@pytest.mark.parametrize("key", ["", *KEYS])
def test_two_ranks_end_as_one_process(key, tmp_path, monkeypatch):
    monkeypatch.setenv("AUTOTRAINER_ONLY", ",".join(keys_of(key)))
    if key == "workers":  # A rank that has one core would be given none.
        prepared, one = BatchSource.prepared, _core.LoaderSettings(workers=1, prefetch=2)
        monkeypatch.setattr(BatchSource, "prepared", lambda self, _, on: prepared(self, one, on))
    serves = ROWS[key]["serves"] if key else None
    uses = uses_of(key) if key else -1
    # A compile takes seconds on each rank, so it gets every fourth habit.
    for name, habit in list(HABITS.items())[:: 4 if key == "compile" else 1]:
        if serves and serves not in habit.touches:
            continue
        for optimizer in SERVED[key] if serves == "optimizer" else ["sgd"]:
            if (name, optimizer) not in STOCK:
                STOCK[name, optimizer] = weights_after(habit, optimizer, tmp_path, True)
            stock, ours = STOCK[name, optimizer], weights_after(habit, optimizer, tmp_path, False)
            faults = list(differences(ours, stock, TOLERANCES["rounding"]))
            assert all_gather(faults) == [[], []], name
            assert not isinstance(stock, Raised), stock.where
    assert not key or uses_of(key) > uses
