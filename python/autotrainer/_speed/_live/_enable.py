"""`enable` and its kin, which begin and end the one tuning that a process has at a time."""

import atexit
import operator
import os
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from types import TracebackType
from typing import Any

from torch import nn
from torch.utils.data import DataLoader

from autotrainer import _core
from autotrainer._base._log import is_verbose, make_log
from autotrainer._base._ranks import PathLike, rank
from autotrainer._base._signals import uninterrupted
from autotrainer._speed._live._context import Scope, workload_text
from autotrainer._speed._live._live_tuning import LiveTuning


@dataclass(frozen=True)
class Options:
    """The options of `enable`."""

    amp: bool | None = None
    compile: bool | None = None
    loaders: bool = True
    plan: PathLike | None = None
    expected_steps: int | None = None
    cache: bool | str = True
    verbose: bool = True
    compile_mode: str = "default"

    def for_core(self) -> tuple[_core.LiveOptions, _core.Request]:
        """Return what the core needs of the options. Raise if one of them is bad."""
        for name in ("amp", "compile", "loaders", "verbose"):
            if (value := getattr(self, name)) not in (True, False, None):
                raise TypeError(f"{name} is {value!r}. Use True or False.")
        if not isinstance(self.plan, str | os.PathLike | None) or self.plan == "":
            raise TypeError(f"plan is {self.plan!r}. Give a file's path, or None.")
        chosen = _core.TechniqueFilter()
        options = _core.LiveOptions(
            expected_steps=_whole_number("expected_steps", self.expected_steps),
            may_compile=self.compile is None or bool(self.compile),
            cache=cache_mode(self.cache),
            workload=workload_text(),
            filter=chosen,
            **({} if self.plan is None else {"plan": Path(self.plan).expanduser()}),
        )
        options.validate()
        request = _core.Request(autotune=True, is_live=True, filter=chosen)
        request.amp = None if self.amp is None else bool(self.amp)
        request.compile, request.compile_mode = bool(self.compile), self.compile_mode
        return options, request


def _whole_number(name: str, value: Any) -> int | None:
    if value is not None and (isinstance(value, bool) or not hasattr(value, "__index__")):
        raise TypeError(f"{name} is {value!r}. Give a whole number of steps, or None.")
    return None if value is None else min(operator.index(value), sys.maxsize)


def cache_mode(cache: object) -> _core.Cache:
    if cache not in (True, False, "refresh"):
        raise ValueError(f"Unknown cache {cache!r}. Use one of: True, False, 'refresh'.")
    return (
        _core.Cache.refresh if cache == "refresh" else _core.Cache.use if cache else _core.Cache.off
    )


@dataclass
class CommandLine:
    """The files that `autotrainer run --tune` was given. A script's own `enable` keeps them."""

    plan: Path | None = None
    report: Path | None = None


class Tuning:
    """What `enable` returns. Leaving it as a context does as `disable`."""

    def __init__(self) -> None:
        self._live: LiveTuning | None = None
        self._search_before: _core.Report | None = None

    def __enter__(self) -> "Tuning":
        return self

    def __exit__(
        self, kind: type[BaseException] | None, _error: object, _where: TracebackType | None
    ) -> None:
        self._finish(is_complete=kind is None)

    def disable(self) -> None:
        """Restore stock behaviour, and print the summary."""
        self._finish(is_complete=True)

    def expect_steps(self, remaining: int) -> None:
        """Tell the tuner how many steps remain, so that it knows what a trial can pay back."""
        if self._live is not None:
            self._live.context.run.expect_steps(_whole_number("remaining", remaining) or 0)

    def _start(self, options: Options, scope: Scope | None) -> None:
        is_loud = bool(options.verbose) and is_verbose()
        live = LiveTuning(
            *options.for_core(), scope, loaders=bool(options.loaders), verbose=is_loud
        )
        if _current:
            _current[0]._finish(is_complete=True)
        _core.forget_fallbacks()
        self._live, self._search_before, _current[:] = live, _core.last_report(), [self]
        live.start()

    @uninterrupted()
    def _finish(self, is_complete: bool) -> None:
        live, self._live = self._live, None
        if live is not None:
            _current.clear()
            report = live.finish(is_complete)
            if report.steps or _core.last_report() is self._search_before:
                _core.record_report(report)


_current: list[Tuning] = []  # It holds the tuning that is under way, if there is one.
command_line = CommandLine()


def current() -> Tuning | None:
    return _current[0] if _current else None


def enable(
    *,
    amp: bool | None = None,
    compile: bool | None = None,
    loaders: bool = True,
    plan: PathLike | None = None,
    expected_steps: int | None = None,
    cache: bool | str = True,
    verbose: bool = True,
) -> Tuning:
    """Speed up all training in this process from now on, by measuring its own steps.

    It returns at once, moves nothing between devices and launches no ranks. A second call replaces
    the options. `last_report()` has the findings so far.

    Args:
        amp, compile: Lower precision, and torch.compile. None uses each where it is measured to
            pay, False never does, and True tries it however short the run is.
        loaders: False leaves data loading alone.
        plan: A JSON file. If it exists, its choices apply from the first step and nothing is
            measured. Otherwise this run's choices are written there.
        expected_steps: The run's length, if it is known. A step of several optimizers is one.
        cache: Whether to start from what earlier runs of this command found, or "refresh".
        verbose: Whether to print each change, and a summary at the end.
    """
    tuning = current() or Tuning()
    plan = command_line.plan if plan is None else plan
    tuning._start(Options(amp, compile, loaders, plan, expected_steps, cache, verbose), None)
    return tuning


def disable() -> None:
    """End the tuning that `enable` began: restore stock behaviour, and print the summary."""
    if tuning := current():
        tuning.disable()


def check_options(**options: Any) -> None:
    known = enable.__kwdefaults__ or {}
    if unknown := sorted(set(options) - set(known)):
        raise TypeError(f"Unknown option {unknown[0]!r}. Use one of: {', '.join(known)}.")
    Options(**options).for_core()


def enable_for(
    model: nn.Module, owns_loader: Callable[[DataLoader[Any]], bool], **options: Any
) -> Tuning:
    """Do as `enable`, for one model, its optimizers and the loaders that `owns_loader` accepts."""
    scope, tuning = Scope(owns_loader=owns_loader), Tuning()
    scope.models.add(model)
    tuning._start(Options(**options), scope)
    return tuning


def tune_prepared(model: nn.Module, loader: DataLoader[Any] | None, options: Options) -> None:
    """Add what `prepare` returns to the tuning that is under way, or begin one for it."""
    live = _current[0]._live if _current else None
    scope = live.context.scope if live else Scope()
    if scope is None:  # All of the process is being tuned already.
        return
    scope.models.add(model)
    if loader is not None:
        scope.loaders.add(loader)
    if live:
        live.adopt_existing()
    else:
        Tuning()._start(options, scope)


def stop_tuning(model: nn.Module) -> _core.Settings | None:
    """End the tuning that `prepare` began for this model, if any, and return its choices."""
    live = _current[0]._live if _current else None
    if live is None or live.context.scope is None or model not in live.context.scope.models:
        return None
    choices = live.report().config
    disable()
    return choices


def last_report() -> _core.Report | None:
    """Return the report of the run that is being tuned, or else of this process's last tuned run or
    search. Before the first there is none."""
    tuning, recorded = current(), _core.last_report()
    if tuning is None or tuning._live is None:
        return recorded
    report = tuning._live.report()
    return report if report.steps or recorded is tuning._search_before else recorded


@atexit.register
def _finish_at_exit() -> None:
    tuning = current()
    live = tuning._live if tuning else None
    is_main = live.context.rank == 0 if live else rank() == 0
    if tuning:  # Python sets `last_value` when an exception ends the program.
        tuning._finish(is_complete=not hasattr(sys, "last_value") or hasattr(sys, "ps1"))
    path, report = command_line.report, _core.last_report()
    # A launcher or a loader's worker has trained nothing, and must not replace the report.
    if path and is_main and report and (report.steps or report.trials):
        is_page = path.suffix.lower() in (".html", ".htm")
        try:
            _core.write_file(path, report.to_html() if is_page else report.to_json())
        except OSError as error:
            make_log().warn(f"the report was not written: {error}")


def _forget_in_child() -> None:
    """A forked process keeps the techniques that are on, and neither measures nor reports."""
    command_line.report = None
    if (tuning := current()) and tuning._live:
        tuning._live.remove_hooks()
        tuning._live = None
    _current.clear()


os.register_at_fork(after_in_child=_forget_in_child)
