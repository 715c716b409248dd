"""Inspects a model and its data before training: the loss, the data checks and the range test."""

import contextlib
import functools
from collections.abc import Callable, Generator, Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch
from torch import nn
from torch.optim import Optimizer

from autotrainer import _core
from autotrainer import sanity as checks
from autotrainer._base._native import native
from autotrainer._base._ranks import world_size
from autotrainer._data._batch_source import with_spare_sampler
from autotrainer._data._indices import length_of
from autotrainer._data._loader import (
    Loader,
    derive,
    is_foreign,
    is_native_whole,
    require_loader,
    settings_of,
    why_not_native,
)
from autotrainer._data._rewinding import rewinding
from autotrainer._data._sampling import joined, parts_of, require_finite, sample_batches
from autotrainer._data._splitting import whole_of
from autotrainer._loop._step import compute_gradients, train_step
from autotrainer._model._batches import (
    call_model,
    compute_loss,
    flat_inputs,
    has_optional_inputs,
    map_tensors,
    pass_optional_inputs,
    split_for,
    tensors_in,
    to_device,
)
from autotrainer._model._copying._copies import copy_of
from autotrainer._model._losses import (
    InferredLoss,
    choose_loss,
    held_parameters,
    kind_of,
    own_parameters,
)
from autotrainer._model._modules import (
    device_of,
    eval_mode,
    is_spread,
    kept_in_eval,
    parameters_of,
    require_module,
    start_training,
)
from autotrainer._model._random import seeded
from autotrainer._model._undo import Undo
from autotrainer._parallel import _ddp, _group
from autotrainer._recipes._hooks import reproducible
from autotrainer._recipes._recipe_optimizer import fused, make_optimizer
from autotrainer._speed._prepare_module import launch_for


def join_job(model: nn.Module) -> torch.device:
    """Auto-launch and join the ranks, for work that precedes `prepare`. Returns the device."""
    require_module(model)
    if is_spread(model):
        raise ValueError("The model is spread over the ranks already. Pass it before prepare.")
    launch_for(model)
    return native.training_device(list(model.named_parameters()), _group.join())


def fastest(loader: Loader, device: torch.device, batch_size: int = 0, **batching: Any) -> Loader:
    """Return a loader with the user's sampler, native if that surely gives the same batches."""
    settings = settings_of(loader)
    settings.native = not why_not_native(loader)
    if batch_size and batch_size != loader.batch_size:
        batching["batch_size"] = batch_size
    return derive(loader, settings, device, **batching)


def name_shortcuts(given: Loader, loader: Loader, is_fused_by_us: bool, log: _core.Log) -> None:
    used = settings_of(loader)
    used.workers = 0 if used.native and is_native_whole(loader) else used.workers
    _core.announce_shortcuts(settings_of(given), used, is_fused_by_us, log)


def name_modes(model: nn.Module, log: _core.Log) -> None:
    kept = set(kept_in_eval(model))
    if message := native.describe_kept([n for n, part in model.named_modules() if part in kept]):
        log.info(message)


def _listed(names: list[str]) -> str:
    return ", ".join(names[:4]) + (f" and {len(names) - 4} more" if len(names) > 4 else "")


def name_loss_parameters(loss_fn: Any, model: nn.Module, log: _core.Log) -> None:
    """Say which of the loss's parameters our optimizer trains, and which it leaves alone."""
    own, held = set(own_parameters(loss_fn, model)), held_parameters(loss_fn, model)
    if trained := [name for name in held if held[name] in own]:
        log.info(f"trained with the model: the loss's {_listed(trained)}")
    if fixed := [name for name in held if held[name] not in own]:
        log.warn(
            f"not trained: the loss's {_listed(fixed)}, as a part in evaluation mode or a whole "
            "network is taken to be a fixed measure. If so, call requires_grad_(False) on it; if "
            "not, move it into the model"
        )


def choose_reading(model: nn.Module, batch: Any, try_loss: Callable[[], None]) -> None:
    """Fill the optional arguments of `forward` from the batch, if only that gives a loss."""
    if not has_optional_inputs(model, batch):
        return
    for fills in (False, True):
        pass_optional_inputs(model, batch, fills)
        with contextlib.suppress(Exception):
            try_loss()
            return
    # Both have failed, so the run will report the error of the usual reading.
    pass_optional_inputs(model, batch, False)


def name_reading(model: nn.Module, batch: Any, log: _core.Log) -> None:
    """Say how a batch of more than two items is read, since nothing declares their order."""
    if not isinstance(batch, tuple | list) or len(batch) < 3:
        return
    count = flat_inputs(model, batch) or 1
    roles = ["input"] * count + ["target"] + ["unused"] * len(batch)
    is_in_doubt = count < len(batch) - 1 and has_optional_inputs(model, batch)
    (log.warn if is_in_doubt else log.info)(
        f"a batch is read as ({', '.join(roles[: len(batch)])}). For another order, yield a "
        "mapping with the names of forward's arguments and 'target'"
    )


def _passes(loader: Loader, derived: Callable[[Loader], Loader]) -> Generator[Any]:
    while True:
        with rewinding(loader) as passes:
            passes.append(batches := iter(derived(loader)))
            if (first := next(batches, None)) is None:
                raise ValueError("The loader yields no batches. A stream must be able to restart.")
            yield first
            yield from batches


def endless(
    loader: Loader, derived: Callable[[Loader], Loader] = lambda loader: loader
) -> AbstractContextManager[Iterator[Any]]:
    """Return a context with batches of `derived(loader)` without end, which a stream gets back."""
    return contextlib.closing(_passes(loader, derived))


class Trainable:
    """A model with its training data, and the loss that was given or is inferred from samples."""

    def __init__(self, model: nn.Module, loader: Loader, loss: Any, log: _core.Log) -> None:
        require_loader(loader)
        self.model, self.loader, self.log = model, whole_of(loader), log
        self.device, self._is_finite = device_of(model), False
        batches = sample_batches(self.loader)
        self._example = batches[0]
        # The first pass of a lazy model makes its weights, which must stay.
        is_lazy = any(map(nn.parameter.is_lazy, (*model.parameters(), *model.buffers())))
        with nullcontext() if is_lazy else Undo(model), seeded(0, model):
            choose_reading(model, self._example, functools.partial(self._try_loss, batches, loss))
            reason = self._choose_loss(batches, loss)
        log.info(f"loss: {reason}")
        name_reading(model, self._example, log)
        name_modes(model, log)

    def _choose_loss(self, batches: list[Any], loss: Any) -> str:
        parts = [parts_of(batch, self.model) for batch in batches]
        self._inputs = joined(inputs[0] for inputs, _ in parts if inputs)
        self._targets = joined(targets for _, targets in parts)
        self.loss_fn, reason = choose_loss(self.model, batches[0], self._targets, loss)
        return reason

    def _example_loss(self) -> torch.Tensor:
        """Return the loss of a batch, with a graph that ends at the model's output."""
        model, batch = self.model, map_tensors(torch.clone, to_device(self._example, self.device))
        with Undo(model, self.loss_fn), eval_mode(model):
            with torch.no_grad():
                output, targets = call_model(model, *split_for(model, batch))
            with torch.enable_grad():
                return compute_loss(output, targets, self.loss_fn)

    def _try_loss(self, batches: list[Any], loss: Any) -> None:
        self._choose_loss(batches, loss)
        self._example_loss()

    def name_untrained(self, optimizer: Optimizer | None = None, advice: str = "") -> None:
        """Warn if the loss has a gradient for something that the optimizer will leave as it is.
        Without `optimizer`, that is ours, which also has a loss module's parameters."""
        model, loss_fn = self.model, self.loss_fn
        if isinstance(loss_fn, InferredLoss):
            return
        held = held_parameters(loss_fn, model).values()
        if optimizer is None:
            name_loss_parameters(loss_fn, model, self.log)
        trained = held if optimizer is None else parameters_of(optimizer)
        with suppress(Exception):  # A step will meet any error too, and report it.
            if finding := native.check_trained(
                self._example_loss(), [*model.parameters(), *trained]
            ):
                self.log.warn(finding + advice)

    def check_data(self, validation: Loader | None = None) -> None:
        findings = checks.report(self._inputs, self._targets, kind_of(self.loss_fn))
        if validation is not None:
            findings += checks.overlap_for(self.model, self.loader, validation)
        for finding in findings:
            self.log.warn(finding)

    def problem(self, scales_lr: bool) -> _core.Problem:
        loader, has_kernels = self.loader, any(p.dim() == 4 for p in self.model.parameters())
        is_plain = isinstance(split_for(self.model, self._example)[0], torch.Tensor)
        dims = max((tensor.dim() for tensor in tensors_in(self._example)), default=0)
        is_stream = isinstance(loader.dataset, torch.utils.data.IterableDataset)
        return _core.Problem(
            samples=0 if is_stream else length_of(loader.sampler),
            batch_size=loader.batch_size or 0,
            resizable=bool(loader.batch_size) and not is_foreign(loader),
            classifies=isinstance(self.loss_fn, InferredLoss) and self.loss_fn.objective.classifies,
            images=has_kernels and is_plain and dims == 4,
            scales_lr=scales_lr,
        )

    def require_finite_data(self) -> None:
        """Raise for a training sample with NaN or Inf. Finite data is read only once."""
        if not self._is_finite:
            require_finite(self.loader, "training")
            self._is_finite = True

    def find_lr(self, recipe: _core.Recipe, seed: int, *span: Any) -> _core.FoundRate:
        """Run the range test and leave no trace. `span` is min_lr, max_lr and num_iters."""
        loss_fn = self.loss_fn
        # An earlier `auto` may have the ranks average the gradients of the loss's parameters.
        if world_size() > 1 and own_parameters(loss_fn, self.model):
            shared = *self.model.modules(), *self.model.parameters()
            loss_fn = copy_of(loss_fn, {id(part): part for part in shared})
        with rewinding(self.loader):  # The undo guard must not put a used-up iterator back.
            return self._range_test(loss_fn, recipe, seed, span)

    def _range_test(
        self, loss_fn: Any, recipe: _core.Recipe, seed: int, span: Any
    ) -> _core.FoundRate:
        undo = Undo(self.model, loss_fn, data=self.loader)
        twin = fused(self.model, make_optimizer(self.model, recipe, loss_fn))
        loader = with_spare_sampler(self.loader)
        supply = endless(loader, lambda loader: fastest(loader, self.device))

        def step(lr: float) -> float:
            for group in twin.param_groups:
                group["lr"] = lr
            batch = next(batches)
            inputs, targets = split_for(self.model, batch)
            loss = train_step(self.model, loss_fn, inputs, targets, twin, autocast=False)
            bad_rows = map(native.first_non_finite_row, tensors_in(batch))
            if not loss.isfinite() and max(bad_rows) >= 0:
                require_finite(self.loader, "training")
            return float(loss)

        with undo, reproducible(seed, loader), _ddp.alone(self.model), supply as batches:
            start_training(self.model)
            return _core.range_test(step, *span)

    def prepare_options(self) -> dict[str, Any]:
        """Return options for `prepare`. DDP must be told of parameters that a step leaves out."""
        if world_size() == 1:
            return {"loss_fn": self.loss_fn}
        with Undo(self.model, self.loss_fn), reproducible(0, self.loader), _ddp.alone(self.model):
            start_training(self.model)
            compute_gradients(self.model, self.loss_fn, *split_for(self.model, self._example))
            unused = any(p.requires_grad and p.grad is None for p in self.model.parameters())
        return {"loss_fn": self.loss_fn, "find_unused_parameters": bool(_group.count_ranks(unused))}
