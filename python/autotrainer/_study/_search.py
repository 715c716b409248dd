"""An Optuna search that ranks share, and that goes on after a kill as if there had been none."""

import copy
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from autotrainer import _core
from autotrainer._study._coordinator import Coordinator
from autotrainer._study._journal import optuna, quiet_optuna
from autotrainer._study._space import Distributions

Params = dict[str, Any]
State = optuna.trial.TrialState
Objective = Callable[[optuna.Trial], float]

_STARTUP_TRIALS = 5


def _outcome_of(trial: optuna.trial.FrozenTrial) -> _core.TrialOutcome:
    values = {name: v if type(v) in (int, float) else str(v) for name, v in trial.params.items()}
    return _core.TrialOutcome(
        number=trial.number + 1,
        score=trial.value if trial.state == State.COMPLETE else None,
        error=str(trial.user_attrs.get("error")) if trial.state == State.FAIL else None,
        params=_core.params_text(values) or "the estimator's own settings",
    )


def _within(trial: optuna.trial.FrozenTrial, space: Distributions) -> bool:
    params = trial.params
    ranges = {name: each for name, each in space.items() if hasattr(each, "low")}
    return params.keys() == space.keys() and all(
        each.low <= params[name] <= each.high for name, each in ranges.items()
    )


@dataclass
class Search:
    """Runs trials until the study has `trials` of them."""

    study: optuna.Study
    trials: int
    seed: int
    coordinator: Coordinator
    log: _core.Log
    # Returns a space that holds the given point, and has room beyond it.
    space_around: Callable[[Params], Distributions] = lambda _: {}
    firsts: Sequence[Callable[[], Params | None]] = ()  # Each makes a point before any is sampled.
    fatal: tuple[type[BaseException], ...] = ()  # Errors that end the search, and not just a trial.
    _first_error: Exception | None = None
    _announced: set[int] = field(default_factory=set)

    def _sample(self, past: list[optuna.trial.FrozenTrial]) -> Params | None:
        """Return a new point, or None if none is left. It samples from a copy of the study, seeded
        by the trial's number, so the point follows from the journal and no repeat is recorded."""
        has_best = self.study.get_trials(False, [State.COMPLETE])
        space = self.space_around(self.study.best_params if has_best else {})
        seed = _core.epoch_seed(self.seed, len(past)) % 2**32
        sampler = optuna.samplers.TPESampler(
            n_startup_trials=_STARTUP_TRIALS, seed=seed, multivariate=True, constant_liar=True
        )
        scratch = optuna.create_study(sampler=sampler, direction=self.study.direction)
        for trial in (copy.copy(trial) for trial in past if _within(trial, space)):
            trial.distributions = space
            scratch.add_trial(trial)
        for _ in range(200):
            params = scratch.ask(space).params
            if all(params != trial.params for trial in past):
                return params
            if scratch.sampler is sampler:
                scratch.sampler = optuna.samplers.RandomSampler(seed)
        return None

    def _suggest(self, trial: optuna.Trial) -> optuna.Trial:
        fixed = self.study._storage.get_trial_system_attrs(trial._trial_id).get("fixed_params", {})
        for name, range_ in self.space_around(fixed).items():
            if name in fixed:
                trial._suggest(name, range_)
        return trial

    def _claim(self) -> optuna.Trial | None:
        """Return the next trial, or None at the end. Only one rank at a time may call it."""
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            past = self.study.get_trials(deepcopy=False)
            if all(trial.state != State.WAITING for trial in past):
                if len(past) >= self.trials or self.coordinator.is_stopped():
                    return None
                params = self.firsts[len(past)]() if len(past) < len(self.firsts) else None
                if (params := self._sample(past) if params is None else params) is None:
                    return None
                self.study.enqueue_trial(params)
            return self._suggest(self.study.ask())

    def _interrupted_trials(self) -> list[optuna.Trial]:
        """Return this rank's share of the trials that were running when an earlier run ended."""
        try:
            trials, peers = self.study.get_trials(False), self.coordinator.peers
        finally:  # No rank may start a trial that another would count as running.
            self.coordinator.barrier()
        self._announced = {trial.number for trial in trials if trial.state.is_finished()}
        if self._announced:
            self.log.info(f"resuming the search after {len(self._announced)} finished trials")
        running = [trial for trial in trials if trial.state == State.RUNNING]
        own = [optuna.Trial(self.study, t._trial_id) for t in running[peers.rank :: peers.size]]
        return list(map(self._suggest, own))

    def _run(self, trial: optuna.Trial, objective: Objective) -> None:
        try:
            self.study.tell(trial, objective(trial))
        except optuna.TrialPruned:
            self.study.tell(trial, state=State.PRUNED)
        except self.fatal:
            raise
        except Exception as error:
            self._first_error = self._first_error or error
            trial.set_user_attr("error", _core.first_line(f"{type(error).__name__}: {error}"))
            self.study.tell(trial, state=State.FAIL)

    def _announce(self) -> None:
        for trial in self.study.get_trials(deepcopy=False):
            if trial.state.is_finished() and trial.number not in self._announced:
                self._announced.add(trial.number)
                _outcome_of(trial).announce(self.trials, self.log)

    @quiet_optuna()
    def run(self, objective: Objective) -> None:
        """Run the search. A signal or a fatal error on any rank stops all ranks. If every trial
        fails, it raises the first one's error."""
        try:
            waiting = self._interrupted_trials()
            while trial := (waiting.pop(0) if waiting else self.coordinator.in_turn(self._claim)):
                self._run(trial, objective)
                self._announce()
        except _core.Preempted:
            self.coordinator.stop()
        except Exception as error:
            self.coordinator.fail(f"{type(error).__name__}: {error}".encode(errors="replace"))
            raise
        self.coordinator.finish(self.log)
        self._announce()
        if not self.study.get_trials(False, [State.COMPLETE]):
            first = self.study.trials[0].user_attrs.get("error", "it was pruned")
            raise self._first_error or RuntimeError(f"No trial was completed. The first: {first}")
