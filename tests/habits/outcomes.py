"""Runs a habit to its end, and compares that end with stock PyTorch's."""

import re
import traceback
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import torch

TOLERANCES = {"bit for bit": 0, "rounding": 2e-4, "lower precision": 8e-2}


@dataclass
class Raised:
    kind: type
    message: str
    where: str

    def gist(self):
        """Return the type and the first words of the message, which name no particular tensor."""
        return self.kind.__name__, re.findall(r"[A-Za-z]+", self.message)[:6]


def plain(value):
    """Return a copy of nested results that can pass between processes."""
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())
    if isinstance(value, torch.Tensor):
        return value.detach().to_dense().cpu().clone()
    if isinstance(value, Mapping):
        return {key: plain(item) for key, item in value.items()}
    return [plain(item) for item in value] if isinstance(value, list | tuple) else value


def outcome_of(habit, script):
    try:
        seen = habit.run(script)
    except Exception as error:
        return Raised(type(error), str(error), traceback.format_exc())
    assert script.was_prepared, "A habit must call script.prepare() or script.start()."
    return plain({"seen": seen, **script.ending()})


def _tensors_differ(ours, stock, tolerance):
    if (ours.shape, ours.dtype) != (stock.shape, stock.dtype):
        return True
    if not tolerance or not stock.numel() or not (stock.is_floating_point() or stock.is_complex()):
        return not torch.allclose(ours, stock, rtol=0, atol=0, equal_nan=True)
    scale = max(stock.abs().nan_to_num(posinf=0).max().item(), 1e-2)
    return not torch.allclose(ours, stock, rtol=0, atol=tolerance * scale, equal_nan=True)


def differences(ours, stock, tolerance, path="result"):
    """Yield a line for each place where two outcomes differ. The tolerance is relative to a
    tensor's largest element."""
    if isinstance(ours, Raised) or isinstance(stock, Raised):
        if type(ours) is not type(stock) or ours.gist() != stock.gist():
            for who, end in (("we", ours), ("stock", stock)):
                yield f"{who}: {end.where if isinstance(end, Raised) else 'no error'}"
    elif type(ours) is not type(stock):
        yield f"{path} is a {type(ours).__name__}, and stock's a {type(stock).__name__}"
    elif isinstance(stock, dict) and list(ours) == list(stock):
        for key in stock:
            yield from differences(ours[key], stock[key], tolerance, f"{path}[{key!r}]")
    elif isinstance(stock, list) and len(ours) == len(stock):
        for index, pair in enumerate(zip(ours, stock, strict=True)):
            yield from differences(*pair, tolerance, f"{path}[{index}]")
    elif isinstance(stock, float | torch.Tensor):
        pair = [torch.tensor(v, dtype=float) if isinstance(v, float) else v for v in (ours, stock)]
        if _tensors_differ(*pair, tolerance):
            yield f"{path} is {pair[0].flatten()[:4]}, and stock's {pair[1].flatten()[:4]}"
    elif isinstance(stock, dict | list) or ours != stock:
        yield f"{path} is {str(ours)[:200]}, and stock's {str(stock)[:200]}"
