"""What scripts do to a model."""

from habits.catalogue import LOADER, MODEL, OPTIMIZER, habit


@habit(LOADER, OPTIMIZER, MODEL, on_ranks=True)
def just_trains(script):
    script.prepare()
    script.train(4)
