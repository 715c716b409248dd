"""DeepSpeed's ZeRO stage 2, which shards the gradients and the optimizer's state."""

import argparse
import copy
import json
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._ranks import current_job, is_main
from autotrainer._loop._joining import Joiner
from autotrainer._model._modules import parameters_of
from autotrainer._parallel import _group
from autotrainer._recipes._state_file import OptimizerState, on_host
from autotrainer._runs._updates import LossScale, Updates
from autotrainer._workloads._instance import WorkloadInstance

_NOT_ELEMENTWISE = (
    torch.optim.LBFGS,
    torch.optim.Adafactor,
    torch.optim.Muon,
    torch.optim.SparseAdam,
)


def _import(device: torch.device) -> Any:
    os.environ.setdefault("DS_ACCELERATOR", device.type)
    os.environ.setdefault("LOCAL_RANK", str(current_job().local_rank))  # srun alone sets none.
    try:
        import deepspeed
    except ModuleNotFoundError as error:
        raise ImportError(
            f"The strategy deepspeed needs {error.name}. Run pip install deepspeed."
        ) from error
    logging.getLogger("DeepSpeed").setLevel(logging.ERROR)
    if device.type == "cpu":  # Or each rank compiles an all-reduce that only inference uses.
        vars(deepspeed.ops)["__compatible_ops__"] = {}
    return deepspeed


class ZeroUpdates(Updates):
    """Updates through a DeepSpeed engine, which is `model` and steps within `add`. The engine holds
    the optimizer's state, so this also has the methods of an OptimizerState."""

    def __init__(
        self, instance: WorkloadInstance, config: _core.TrainConfig, scale: LossScale
    ) -> None:
        model, optimizer = instance.model, instance.optimizer
        if isinstance(optimizer, _NOT_ELEMENTWISE):
            raise ValueError(
                f"DeepSpeed cuts the parameters up, and {type(optimizer).__name__} needs them "
                "whole. Use SGD, Adam or AdamW, or the strategy ddp."
            )
        joiner = Joiner(model, optimizer, is_joined=True)
        self._deepspeed, listed = _import(instance.device), OptimizerState(optimizer, model).names()
        names = dict(zip(parameters_of(optimizer), listed, strict=True))
        groups = optimizer.param_groups  # DeepSpeed drops an empty one, and fails on a frozen one.
        groups[:] = [group for group in groups if any(p.requires_grad for p in group["params"])]
        # DeepSpeed puts one flat tensor in the place of each group's parameters.
        self._groups = [[(names[p], p) for p in g["params"] if p.requires_grad] for g in groups]
        place = argparse.Namespace(device_rank=instance.device.index or 0)
        settings = json.loads(config.deepspeed_json(sum(p.numel() for p in model.parameters())))
        self._engine = self._deepspeed.initialize(place, model, optimizer, config=settings)[0]
        super().__init__(self._engine, self._engine.optimizer.optimizer, config, scale, joiner)
        self._excess = 1.0  # The factor by which the engine's gradients are too large.
        log = make_log()
        log.info(f"DeepSpeed ZeRO stage 2 on {current_job().world_size} ranks")
        if instance.workload.train_step and not config.max_grad_norm:
            log.info("it updates within backward: train_step cannot clip, as max_grad_norm can")

    def _defer_reduction(self, on: bool) -> None:
        self._engine.set_gradient_accumulation_boundary(not on)

    def add(self, loss: Tensor, backward: Callable[[Tensor], None] = Tensor.backward) -> None:
        loss = self._weigh(loss)
        # The engine keeps the earlier gradients to itself, but divides them by its loss scale.
        self._excess = self._excess / self._earlier if self._pending else 1.0
        self._engine.optimizer.override_loss_scale(self.scale.get_scale() * self._excess)
        self._engine.backward(loss, scale_wrt_gas=False)
        self._engine.step()
        if self._pending + 1 == self._steps and self.scale.is_enabled():
            # The scale learns of the engine's overflow from a gradient that is made up for it.
            flag = self.scale.scale(loss.new_zeros((), dtype=torch.float32))
            flag.grad = torch.full_like(flag, torch.inf if self._engine.optimizer.overflow else 0)
            self.scale.unscale_and_update([flag])

    def _flats(self) -> Iterator[tuple[Tensor, list[tuple[str, Tensor]]]]:
        flats = (group["params"][0] for group in self._optimizer.param_groups)
        return zip(flats, self._groups, strict=True)

    def save(self) -> dict[str, Any]:
        """Return the whole state on rank 0, which any strategy and number of ranks can load."""
        state = {}
        for flat, members in self._flats():
            for key, value in self._optimizer.state.get(flat, {}).items():
                for name, parameter in members:
                    is_cut = isinstance(value, Tensor) and value.shape == flat.shape
                    whole = _gathered(parameter, value) if is_cut else value
                    if is_main():
                        state.update(on_host({f"{name}/{key}": whole}))
        return state

    def load(self, state: dict[str, Any]) -> None:
        places = {name: (flat, p) for flat, members in self._flats() for name, p in members}
        for label, value in state.items():
            name, _, key = label.rpartition("/")
            flat, parameter = places[name]
            own = self._optimizer.state[flat]
            if isinstance(value, Tensor) and value.shape == parameter.shape and key != "step":
                if key not in own:
                    own[key] = torch.zeros_like(flat)
                there, here = _overlap(parameter)
                own[key][here] = value.flatten()[there]
            else:
                own[key] = copy.deepcopy(value)
        self._optimizer.load_state_dict(self._optimizer.state_dict())  # Places the step counts.
        for _, parameter in places.values():  # The engine keeps its own copy of the weights.
            self._deepspeed.utils.safe_set_full_fp32_param(parameter, parameter.detach())


def _overlap(parameter: Any) -> tuple[slice, slice]:
    """Return where this rank's part of a parameter lies in the parameter and in the flat tensor.
    DeepSpeed's own accessors miss the state of every group but the first."""
    if (mapping := parameter._hp_mapping) is None:
        return slice(0), slice(0)
    there, here = mapping.lp_fragment_address, mapping.hp_fragment_address
    return slice(there.start, there.start + there.numel), slice(here.start, here.start + here.numel)


def _gathered(parameter: Tensor, part: Tensor) -> Tensor:
    whole, (there, here) = part.new_zeros(parameter.numel()), _overlap(parameter)
    whole[there] = part[here]
    _group.all_reduce(whole)
    return whole.view(parameter.shape)
