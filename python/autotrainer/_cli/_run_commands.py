"""The commands `autotrainer train` and `autotrainer replay`."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import autotrainer
from autotrainer import _core

_FLAGS = {"strategy": "distributed.strategy", "precision": "precision.mode"}


def add_train_options(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("workload", metavar="WORKLOAD", help="a Python file with get_workload()")
    add("--config", type=Path, metavar="FILE", help="YAML; without it, the defaults")
    add("--strategy", metavar="S", help="ddp, fsdp or deepspeed, instead of the file's")
    add("--precision", metavar="P", help="fp32, bf16 or fp16, instead of the file's")
    add("--seed", type=int, default=0, metavar="N", help="of the weights and the order (0)")
    add("--card", type=Path, metavar="FILE", help="by default, beside the checkpoint")
    add("--print-config", action="store_true", help="print the settings as JSON, and stop")


def add_replay_options(command: argparse.ArgumentParser) -> None:
    command.add_argument("card", type=Path, metavar="CARD", help="as autotrainer train wrote it")
    command.add_argument("--workload", metavar="FILE", help="if it has moved")


def _relaunched(arguments: argparse.Namespace, nproc: int) -> int:
    command = [sys.executable, "-m", "autotrainer", *arguments.words]
    return _core.run(list(map(os.fsencode, command)), nproc, True)


def _print_config(arguments: argparse.Namespace, config: _core.TrainConfig) -> None:
    with contextlib.redirect_stdout(sys.stderr):
        workload = autotrainer.load_workload(arguments.workload)
    config.batch_size = config.batch_size or workload.default_batch_size
    autotrainer.print0(config.with_backend(bool(_core.detect().gpus)).to_json())


def train(arguments: argparse.Namespace) -> int:
    config = _core.read_config(arguments.config)
    for flag, key in _FLAGS.items():
        if (value := getattr(arguments, flag)) is not None:
            config.set(key, os.fsencode(value), f"--{flag}")
    _core.check_outputs({"card": arguments.card}, {"config": arguments.config}, autotrainer.rank())
    if arguments.print_config:
        _print_config(arguments, config)
        return 0
    if _core.should_auto_launch(_core.detect_job(), gpus := len(_core.detect().gpus)):
        return _relaunched(arguments, gpus)
    from autotrainer._runs._config_run import train_workload

    train_workload(Path(arguments.workload), config, arguments.seed, arguments.card)
    return 0


def replay(arguments: argparse.Namespace) -> int:
    card, gpus = _core.read_card(arguments.card), len(_core.detect().gpus)
    has_room = not gpus or gpus >= card.ranks
    if has_room and _core.should_auto_launch(_core.detect_job(), card.ranks):
        return _relaunched(arguments, card.ranks)
    autotrainer.replay(arguments.card, workload=arguments.workload)
    return 0
