"""The step that trials run in place of the user's, and the search for one that fits the model."""

import enum
import itertools
import re
import traceback
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._loop._step import zero_grad
from autotrainer._model._batches import LossFn, call_model, checked_loss, split_for
from autotrainer._speed import _guesses
from autotrainer._speed._guesses import Guess

Scaler = torch.amp.GradScaler

_WRONG_TYPE = re.compile(r"dtype|scalar type|Input type")
_WRONG_ARGUMENTS = re.compile(r"positional argument|keyword argument")


class Stage(enum.IntEnum):
    """The parts of a step, in their order."""

    FORWARD = 0
    LOSS = 1
    BACKWARD = 2
    UPDATE = 3


def cause_of(error: Exception) -> str:
    return f"{type(error).__name__}: {_core.first_line(str(error))}"


class StepError(RuntimeError):
    """The failure of a guessed step. Its text says which part failed and why, and the remedy."""

    def __init__(self, stage: Stage, error: Exception, has_loss_fn: bool) -> None:
        self.stage, self.cause = stage, cause_of(error)
        part, remedy = self._explained(has_loss_fn)
        if _core.is_out_of_memory(self.cause):
            remedy = "Use a smaller batch, or call it before an optimizer's state is loaded."
        super().__init__(f"{part} fails in a trial step ({self.cause}). {remedy}")

    def _explained(self, has_loss_fn: bool) -> tuple[str, str]:
        if self.stage == Stage.FORWARD:
            return "the model", self._remedy_for_forward()
        if self.stage == Stage.UPDATE:
            return "the optimizer's step", "Leave the optimizer out, to measure the model alone."
        if self.stage == Stage.BACKWARD:
            return "the backward pass", "The loss must be one number with a graph of its own."
        if has_loss_fn:
            return "loss_fn(output, target)", "Correct it, or leave it out to have one inferred."
        return "the inferred loss", "Pass loss_fn, a function of (output, target)."

    def _remedy_for_forward(self) -> str:
        if 'missing the required "forward"' in self.cause:
            return "Give it a forward that takes a batch's inputs."
        if _WRONG_TYPE.search(self.cause):
            return "Convert the batch to the model's types in the data set or its collate_fn."
        if _WRONG_ARGUMENTS.search(self.cause):
            return "Yield ((a, b), target) for model(a, b), or a mapping with forward's names."
        return "Move what the loop does to a batch into the data set or the model's forward."

    @property
    def progress(self) -> tuple[int, bool]:
        """How far the step got. The guess that got furthest has most likely met the real cause."""
        is_misfit = _WRONG_TYPE.search(self.cause) or _WRONG_ARGUMENTS.search(self.cause)
        return self.stage, not is_misfit


@dataclass
class TrialStep:
    """One guess at each part of the user's step."""

    convert: Guess
    call: Guess
    loss: Guess
    has_loss_fn: bool
    gives_closure: bool = False
    stage: Stage = Stage.FORWARD  # The part that is running, or that has failed.

    def words(self) -> str:
        closure = "give the optimizer a closure" if self.gives_closure else ""
        return ", ".join(
            filter(None, (self.convert.words, self.call.words, self.loss.words, closure))
        )

    def gradients(self, batch: Any, scaler: Scaler) -> Tensor:
        """Run the forward and the backward pass, and return the loss with its graph."""
        self.stage = Stage.FORWARD
        output, targets = self.call.run(self.convert.run(batch))
        self.stage = Stage.LOSS
        loss: Tensor = self.loss.run(output, targets)
        if not isinstance(loss, Tensor):
            raise TypeError(f"it gave {type(loss).__name__}, not a tensor")
        self.stage = Stage.BACKWARD
        scaler.scale(loss).backward()
        return loss

    def update(self, batch: Any, optimizer: Optimizer, scaler: Scaler) -> None:
        def closure() -> Any:
            zero_grad(optimizer)
            return self.gradients(batch, scaler)

        self.stage = Stage.UPDATE
        try:
            scaler.step(optimizer, *[closure] * self.gives_closure)
        finally:
            self.stage = Stage.UPDATE  # The closure has gone through the other stages.
        scaler.update()
        zero_grad(optimizer)

    @contextmanager
    def explained(self) -> Iterator[None]:
        """Raise a StepError for a failure in the block."""
        try:
            yield
        except Exception as error:
            raise StepError(self.stage, error, self.has_loss_fn) from error


def guessed_steps(model: nn.Module, loss_fn: LossFn | None, example: Any) -> list[TrialStep]:
    """Return the steps that a user's loop may be taking, the likeliest first."""
    has_loss_fn = loss_fn is not None
    calls, conversions = (
        _guesses.calls(model, example, has_loss_fn),
        _guesses.conversions(model, example),
    )
    parts = itertools.product(calls, conversions, _guesses.losses(loss_fn))
    return [TrialStep(convert, call, loss, has_loss_fn) for call, convert, loss in parts]


def own_step(model: nn.Module, loss_fn: LossFn | None) -> TrialStep:
    """Return the step that `autotune` hands out, which trains and so may guess nothing."""

    def call(batch: Any) -> tuple[Any, tuple[Any, Any]]:
        inputs, targets = split_for(model, batch)
        output, targets = call_model(model, inputs, targets)
        return output, (inputs, targets)

    loss = Guess(lambda output, given: checked_loss(model, given[0], output, given[1], loss_fn))
    return TrialStep(Guess(lambda batch: batch), Guess(call), loss, loss_fn is not None)


def first_that_runs(steps: list[TrialStep], rehearse: Callable[[TrialStep], None]) -> TrialStep:
    """Return the first of the steps that `rehearse` can run. If there is none, raise the error of
    the one that got furthest."""
    failure: StepError | None = None
    failed_calls: set[tuple[Guess, Guess]] = set()
    waiting = deque(steps)
    while waiting:
        step = waiting.popleft()
        if (step.call, step.convert) in failed_calls:
            continue
        try:
            with step.explained():
                rehearse(step)
            return step
        except StepError as error:
            if _core.is_out_of_memory(error.cause):
                raise
            traceback.clear_frames(getattr(error.__cause__, "__traceback__", None))  # Activations.
            failure = error if failure is None or error.progress > failure.progress else failure
        if step.stage == Stage.FORWARD:
            failed_calls.add((step.call, step.convert))
        elif step.stage == Stage.UPDATE:  # The rest fits, so only a closure is left to try.
            waiting = deque([] if step.gives_closure else [replace(step, gives_closure=True)])
    assert failure is not None
    raise failure
