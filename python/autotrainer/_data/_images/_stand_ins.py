"""Tensors that stand in for transformed images which have not been computed yet.

A data set that only returns its image lets the whole batch be computed at once, on threads and
straight into the batch. Any other use of a stand-in computes it first, and makes it an ordinary
tensor. It has no memory until then, and native code that asks for that gets an error.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from autotrainer._base import _compat
from autotrainer._base._native import native
from autotrainer._data._images._jobs import Job, render, wrapped_class

_JOB = "_autotrainer_job"


def _compute_all_in(value: Any) -> None:
    if isinstance(value, StandIn):
        compute([value], 0)
    elif isinstance(value, list | tuple | dict):
        for part in value.values() if isinstance(value, dict) else value:
            _compute_all_in(part)


def _call(function: Callable[..., Any], _: Any, arguments: Any = (), options: Any = None) -> Any:
    _compute_all_in([arguments, options])
    return function(*arguments, **(options or {}))


class StandIn(Tensor):
    __torch_function__ = classmethod(lambda _, *call: _call(*call))
    # Functions such as `torch.tensor` bypass the method above, and arrive here.
    __torch_dispatch__ = classmethod(lambda _, *call: _call(*call))  # type: ignore[assignment]

    def as_subclass(self, cls: Any) -> Any:
        compute([self], 0)
        return self.as_subclass(cls)


@functools.cache
def _wrapped_stand_in() -> Any:
    return type("Image", (StandIn, wrapped_class()), {})


def stand_in_for(job: Job) -> Tensor:
    kind = _wrapped_stand_in() if job.form.is_wrapped else StandIn
    tensor = _compat.tensor_without_memory(kind, job.shape, job.dtype)
    native.forbid_reading(tensor)
    vars(tensor)[_JOB] = job
    return tensor


def compute(tensors: Sequence[Tensor], helpers: int) -> None:
    """Turn stand-ins into the tensors that they stand for."""
    for tensor in tensors:
        if _JOB not in vars(tensor):  # The program has given a tensor the class of a stand-in.
            native.take_over(tensor, tensor)
            tensor.__class__ = Tensor if type(tensor) is StandIn else wrapped_class()
    tensors = [tensor for tensor in tensors if _JOB in vars(tensor)]
    jobs: list[Job] = [vars(tensor)[_JOB] for tensor in tensors]
    images = [torch.empty(job.shape, dtype=job.dtype, device="cpu") for job in jobs]
    render(jobs, images, helpers)
    for tensor, job, image in zip(tensors, jobs, images, strict=True):
        native.take_over(tensor, image)
        del vars(tensor)[_JOB]
        tensor.__class__ = wrapped_class() if job.form.is_wrapped else Tensor


def stacked(
    column: Sequence[Any], allocate: Callable[[list[int], torch.dtype], Tensor], helpers: int
) -> Tensor | None:
    """Return the batch of these stand-ins, or None unless all are stand-ins of one shape."""
    if not all(isinstance(each, StandIn) and _JOB in vars(each) for each in column):
        return None
    jobs: list[Job] = [vars(each)[_JOB] for each in column]
    if len({(job.shape, job.dtype) for job in jobs}) != 1:
        return None
    batch = allocate([len(jobs), *jobs[0].shape], jobs[0].dtype)
    render(jobs, [batch], helpers)
    if any(job.form.is_wrapped for job in jobs):  # torchvision has a setting for this type.
        return batch.as_subclass(type(torch.stack([wrapped_class()(torch.zeros(1, 1, 1))])))
    return batch
