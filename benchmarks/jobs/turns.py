"""Starts the processes of process.py, and lets only one of them run at a time."""

import os
import signal
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from contextlib import ExitStack, suppress
from typing import Any

from peers import HERE, served


class Player:
    """A job's process, which is suspended between its turns together with its workers.

    Otherwise it would prefetch batches or compile for free, and on the cores of its rival.
    """

    def __init__(self, ask: Callable[..., Any]) -> None:
        self.ask = ask
        self.group: int | None = None

    def __call__(self, method: str, *arguments: Any) -> Any:
        self.group = self.group or self.ask("load")
        self.send(signal.SIGCONT)
        answer = self.ask(method, *arguments)
        self.send(signal.SIGSTOP)
        return answer

    def send(self, number: signal.Signals) -> None:
        if self.group:
            with suppress(ProcessLookupError):
                os.killpg(self.group, number)


def start(
    stack: ExitStack,
    name: str,
    kind: str,
    python: str = sys.executable,
    verbose: bool = False,
    **variables: str,
) -> Player:
    """Starts a job on the CPU with empty caches. It returns at once, so that imports overlap."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    variables |= {
        "AUTOTRAINER_CACHE_DIR": f"{folder}/autotrainer",
        "TORCHINDUCTOR_CACHE_DIR": f"{folder}/inductor",
        "AUTOTRAINER_LOG_LEVEL": "info" if verbose else "warning",
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONPATH": os.pathsep.join(filter(None, [str(HERE), os.environ.get("PYTHONPATH")])),
    }
    command = python, "-m", "jobs.process", name, kind, *["--verbose"] * verbose
    player = Player(stack.enter_context(served(*command, **variables)))
    stack.callback(player.send, signal.SIGCONT)  # A suspended process could not exit.
    return player


def wait_for(*players: Player) -> None:
    """Returns when all have imported torch and made their data, and are suspended."""
    for player in players:
        player("run", 0)


def settle(ours: Player, seconds: float) -> bool:
    """Trains until the tuner has settled or the time has passed, and returns whether it settled."""
    deadline = time.monotonic() + seconds
    while not (settled := ours("report")["settled"]) and time.monotonic() < deadline:
        ours("run_for", min(1, deadline - time.monotonic()))
    return settled


def take_turns(
    players: Mapping[str, Callable[[str, int], float]], steps: int, rounds: int
) -> dict[str, list[float]]:
    """Returns each player's seconds for `steps` steps in each round. The order alternates."""
    times: dict[str, list[float]] = {label: [] for label in players}
    for number in range(rounds):
        for label in list(players)[:: -1 if number % 2 else 1]:
            times[label].append(players[label]("run", steps))
    return times
