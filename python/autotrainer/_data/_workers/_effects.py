"""Keeps a worker's batch from having effects before the program takes it, which it may never do.

What the data set prints, warns of or logs is recorded, for the program to repeat. A batch that
writes to a file is given up, for the program to make.
"""

import functools
import logging
import os
import sys
import traceback
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from autotrainer._base._object_state import Uncopyable

Output = list[Callable[[], None]]

_FILE_EVENTS = {"open", "os.remove", "os.rename", "os.truncate"}


def _print(stream: str, text: str) -> None:
    print(text, end="", file=getattr(sys, stream))


def _flush(stream: str) -> None:
    print(end="", file=getattr(sys, stream), flush=True)


def _warn(message: Any, category: type[Warning], file: str, line: int, module: str) -> None:
    namespace = getattr(sys.modules.get(module), "__dict__", {})
    shown = namespace.setdefault("__warningregistry__", {})
    warnings.warn_explicit(message, category, file, line, module, shown)


def _log(logger: logging.Logger, record: logging.LogRecord) -> None:
    logger.handle(record)


class _Stream:
    """Stands in for `sys.stdout` or `sys.stderr`."""

    def __init__(self, name: str, record: Callable[..., None]) -> None:
        self._name, self._record, self.original = name, record, getattr(sys, name)

    def write(self, text: str) -> int:
        self._record(_print, self._name, text)
        return len(text)

    def writelines(self, lines: Iterable[str]) -> None:
        self.write("".join(lines))

    def flush(self) -> None:
        self._record(_flush, self._name)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original, name)


class _Refused(BaseException):
    """Stops a write. A data set's `except Exception` must not go on to a substitute sample."""


class Effects:
    """Takes over this process's warnings, logging and files for good, so it is for workers only."""

    def __init__(self) -> None:
        self._output: Output = []
        self._is_holding = self._has_refused = False
        self._streams = _Stream("stdout", self._record), _Stream("stderr", self._record)
        # The program's filters decide what is shown. Only an error must be raised in place.
        filters: Any = warnings.filters
        filters[:] = [("error" if f[0] == "error" else "always", *f[1:]) for f in filters]
        warnings.simplefilter("always", append=True)
        warnings.showwarning = self._record_warning  # type: ignore[assignment]
        logging.Logger.handle = lambda *call: self._record_log(*call)  # type: ignore[method-assign]
        sys.dont_write_bytecode = True
        sys.addaudithook(self._refuse_writes())

    @contextmanager
    def held_back(self) -> Iterator[Output]:
        """Yield the list that receives the block's output. Raise if the block tried to write."""
        self._output, self._is_holding, self._has_refused = [], True, False
        sys.stdout, sys.stderr = self._streams
        try:
            yield self._output
        finally:
            sys.stdout, sys.stderr = (stream.original for stream in self._streams)
            self._is_holding = False
            if self._has_refused:
                raise Uncopyable("making a batch writes to a file, which must not be done ahead")

    def _record(self, function: Callable[..., None], *arguments: Any) -> None:
        if self._is_holding:
            self._output.append(functools.partial(function, *arguments))

    def _record_warning(self, message: Any, category: Any, file: str, line: int, *_: Any) -> None:
        frames = (frame for frame, _ in traceback.walk_stack(sys._getframe()))
        source = next((f.f_globals for f in frames if f.f_code.co_filename == file), {})
        self._record(_warn, message, category, file, line, source.get("__name__", file))

    def _record_log(self, logger: logging.Logger, record: logging.LogRecord) -> None:
        # Its arguments may change before it is sent, and a traceback cannot be pickled.
        record.msg, record.args = record.getMessage(), None
        if record.exc_info:
            record.exc_text = logging.Formatter().formatException(record.exc_info)
            record.exc_info = None
        self._record(_log, logger, record)

    def _refuse_writes(self) -> Callable[[str, tuple[Any, ...]], None]:
        """Return an audit hook. Python calls a plain function faster than a method."""

        def hook(event: str, arguments: tuple[Any, ...]) -> None:
            if event in _FILE_EVENTS and self._is_holding and _is_write(event, *arguments):
                self._has_refused = True
                raise _Refused

        return hook


def _is_write(event: str, path: Any, *details: Any) -> bool:
    if event != "open":
        return True
    is_file = not isinstance(path, int) and path != os.devnull  # A subprocess needs these two.
    return is_file and bool(details[1] & (os.O_ACCMODE | os.O_CREAT))
