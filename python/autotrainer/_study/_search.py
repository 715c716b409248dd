"""An Optuna search that ranks share, and that goes on after a kill as if there had been none."""

import copy
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from autotrainer import _core
from autotrainer._study._coordinator import Coordinator
from autotrainer._study._journal import optuna
from autotrainer._study._space import Distributions

Params = dict[str, Any]
State = optuna.trial.TrialState
Objective = Callable[[optuna.Trial], float]

_STARTUP_TRIALS = 5


def best_params_of(study: optuna.Study) -> Params:
    """Empty before a trial is complete."""
    return study.best_params if study.get_trials(False, [State.COMPLETE]) else {}


def _describe(params: Params) -> str:
    values = {name: v if type(v) in (int, float) else str(v) for name, v in params.items()}
    return _core.params_text(values) or "the estimator's own settings"


def _within(trial: optuna.trial.FrozenTrial, space: Distributions) -> bool:
    params = trial.params
    ranges = {name: each for name, each in space.items() if hasattr(each, "low")}
    return params.keys() == space.keys() and all(
        each.low <= params[name] <= each.high for name, each in ranges.items()
    )


class Search:
    """`space_around` gives a space that holds a point, and has room beyond it. `firsts` make the
    points that come before any is sampled; one may give None. A `fatal` error ends the search."""

    def __init__(
        self, study: optuna.Study, trials: int, seed: int, coordinator: Coordinator, log: _core.Log
    ) -> None:
        self.study, self._trials, self._seed, self._coordinator, self._log = (
            study,
            trials,
            seed,
            coordinator,
            log,
        )
        self.space_around: Callable[[Params], Distributions] = lambda _: {}
        self.firsts: Sequence[Callable[[], Params | None]] = ()
        self.fatal: tuple[type[BaseException], ...] = ()
        self._first_error: Exception | None = None
        self._told: set[int] = set()

    def _sample(self, past: list[optuna.trial.FrozenTrial]) -> Params | None:
        """From a copy of the study, seeded by the trial's number: so the point follows from the
        journal alone, and a repeated one is never recorded. None if no new one is left."""
        space = self.space_around(best_params_of(self.study))
        seed = _core.epoch_seed(self._seed, len(past)) % 2**32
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
        with self._coordinator.turn(), warnings.catch_warnings():
            warnings.simplefilter("ignore", optuna.exceptions.ExperimentalWarning)
            past = self.study.get_trials(deepcopy=False)
            if all(trial.state != State.WAITING for trial in past):
                if len(past) >= self._trials or self._coordinator.is_stopped():
                    return None
                params = self.firsts[len(past)]() if len(past) < len(self.firsts) else None
                if (params := self._sample(past) if params is None else params) is None:
                    return None
                self.study.enqueue_trial(params)
            return self._suggest(self.study.ask())

    def _cut_off(self) -> list[optuna.Trial]:
        """This rank's share of the trials that were running when an earlier run ended."""
        running = self.study.get_trials(False, [State.RUNNING])
        self._told = {t.number for t in self.study.get_trials(False) if t.state.is_finished()}
        if self._told:
            self._log.info(f"resuming the search after {len(self._told)} finished trials")
        peers = self._coordinator.peers
        own = [optuna.Trial(self.study, t._trial_id) for t in running[peers.rank :: peers.size]]
        self._coordinator.gather(
            ""
        )  # No rank may start a trial that another would count among these.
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
            if trial.state.is_finished() and trial.number not in self._told:
                self._told.add(trial.number)
                outcome = "pruned" if trial.state == State.PRUNED else f"{trial.value or 0:.4g}"
                if failed := trial.state == State.FAIL:
                    outcome = f"failed ({trial.user_attrs.get('error')})"
                tell = self._log.warn if failed else self._log.info
                tell(
                    f"trial {trial.number + 1}/{self._trials}: {outcome}; {_describe(trial.params)}"
                )

    def _work(self, objective: Objective) -> None:
        waiting = self._cut_off()
        while trial := (waiting.pop(0) if waiting else self._claim()):
            self._run(trial, objective)
            self._announce()

    def run(self, objective: Objective) -> None:
        """A signal or a fatal error on any rank stops all. If every trial fails, it raises the
        first one's error."""
        fault = None
        try:
            self._work(objective)
        except _core.Preempted:
            self._coordinator.stop()
        except Exception as error:
            fault = error
            self._coordinator.stop()
        own = f"{type(fault).__name__}: {fault}" if fault else "!" * self._coordinator.is_stopped()
        reasons = [reason for reason in self._coordinator.gather(own) if reason]
        if fault:
            raise fault
        if errors := [reason for reason in reasons if reason != "!"]:
            raise RuntimeError(f"Another rank ended the search: {errors[0]}")
        if reasons:
            _core.stop_preempted("in the search", self._coordinator.peers, self._log)
        self._announce()
        if not self.study.get_trials(False, [State.COMPLETE]):
            first = self.study.trials[0].user_attrs.get("error", "it was pruned")
            raise self._first_error or RuntimeError(f"No trial was completed. The first: {first}")
