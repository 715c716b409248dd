"""DeepSpeed's ZeRO stage 2, which shards the gradients and the optimizer's state."""

import argparse
import copy
import logging
import os
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer._base._ranks import current_job, is_main
from autotrainer._model._modules import parameters_of
from autotrainer._parallel import _group
from autotrainer._recipes import _state_file
from autotrainer._runs._updates import LossScale, Updates

# Their update of an element depends on the others of its tensor.
_WHOLE = tuple(getattr(torch.optim, name) for name in ("LBFGS", "Adafactor", "Muon", "SparseAdam"))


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


def _settings(config: _core.TrainConfig, model: nn.Module) -> dict[str, Any]:
    """The weights stay fp32, and precision is autocast's, as under the other strategies."""
    bucket = min(sum(parameter.numel() for parameter in model.parameters()) + 1, 50_000_000)
    return {
        "train_micro_batch_size_per_gpu": config.batch_size,
        "gradient_accumulation_steps": config.gradient_accumulation_steps,
        "gradient_clipping": config.max_grad_norm,
        "zero_optimization": {"stage": 2, "reduce_bucket_size": bucket},
        "zero_allow_untested_optimizer": True,
    }


class ZeroUpdates(Updates):
    def __init__(
        self,
        model: nn.Module,
        optimizer: Optimizer,
        config: _core.TrainConfig,
        scale: LossScale,
        device: torch.device,
    ) -> None:
        if isinstance(optimizer, _WHOLE):
            raise ValueError(
                f"DeepSpeed cuts the parameters up, and {type(optimizer).__name__} needs them "
                "whole. Use SGD, Adam or AdamW, or the strategy ddp."
            )
        super().__init__(model, optimizer, config, scale)
        self._deepspeed, self._steps_in = _import(device), True
        names = dict(
            zip(parameters_of(optimizer), _state_file.names_in(optimizer, model), strict=True)
        )
        groups = optimizer.param_groups  # It drops an empty one, and fails on a frozen one.
        groups[:] = [group for group in groups if any(p.requires_grad for p in group["params"])]
        # DeepSpeed puts one flat tensor in the place of each group's parameters.
        self._groups = [
            [(names[p], p) for p in group["params"] if p.requires_grad]
            for group in optimizer.param_groups
        ]
        place = argparse.Namespace(device_rank=device.index or 0)
        self.engine = self._deepspeed.initialize(
            place, model, optimizer, config=_settings(config, model)
        )[0]
        self._optimizer = self.engine.optimizer.optimizer

    def _begin(self, is_last: bool) -> None:
        self.engine.set_gradient_accumulation_boundary(is_last)

    def _backward(self, loss: Tensor, is_last: bool, run: Callable[[Tensor], None]) -> None:
        if self.scale.is_enabled():
            self.engine.optimizer.override_loss_scale(self.scale.get_scale())
        self.engine.backward(loss, scale_wrt_gas=False)
        self.engine.step()
        if is_last and self.scale.is_enabled():
            verdict = self.scale.scale(loss.new_zeros((), dtype=torch.float32))
            verdict.grad = torch.full_like(
                verdict, torch.inf if self.engine.optimizer.overflow else 0
            )
            self.scale.settle([verdict])

    def _flats(self) -> Iterator[tuple[Tensor, list[tuple[str, Tensor]]]]:
        flats = (group["params"][0] for group in self._optimizer.param_groups)
        return zip(flats, self._groups, strict=True)

    def state(self) -> dict[str, Any]:
        """Whole on rank 0, so that any strategy and number of ranks can resume from it."""
        state = {}
        for flat, members in self._flats():
            for key, value in self._optimizer.state.get(flat, {}).items():
                for name, parameter in members:
                    is_cut = isinstance(value, Tensor) and value.shape == flat.shape
                    whole = _gathered(parameter, value) if is_cut else value
                    if is_main():
                        state.update(_state_file.on_host({f"{name}/{key}": whole}))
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

    def note_new_weights(self) -> None:
        for members in self._groups:
            for _, parameter in members:
                self._deepspeed.utils.safe_set_full_fp32_param(parameter, parameter.detach())


def _overlap(parameter: Any) -> tuple[slice, slice]:
    """This rank's part of a parameter: where it lies in that, and where in the flat tensor.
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
