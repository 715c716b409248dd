"""One contestant of images.py: `image_loaders.py CONTESTANT DATA`. Each makes like batches."""

import functools
import random
import sys
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import io
from torchvision.transforms import v2

import image_data
from image_data import MEAN, STD
from peers import serve

BATCH = 64
DATA = sys.argv[-1]


def further_steps(data: str) -> tuple[list[Any], list[Any]]:
    """Return v2's equivalents of a pipeline's steps before and after it is normalized."""
    return {
        "hand_written": (
            [v2.ColorJitter(0.4, 0.4, 0.4, 0.1), v2.RandomRotation(15)],
            [v2.RandomErasing()],
        ),
        "timm_default": ([v2.ColorJitter(0.4, 0.4, 0.4)], []),
        # Each of timm's two steps applies with a chance of a half.
        "timm_deit": (
            [v2.RandAugment(1, 27, 31, v2.InterpolationMode.BILINEAR)],
            [v2.RandomErasing(0.25, value="random")],
        ),
    }.get(data, ([], []))


def stock(dataset: Any) -> Iterable[Any]:
    return DataLoader(dataset, BATCH, shuffle=True)


def ours(dataset: Any, cache: str | None = None) -> Iterable[Any]:
    import autotrainer

    return autotrainer.fast_loader(stock(dataset), cache=cache)


class AsTensors(Dataset):
    """As torchvision advises: its own decoder, and v2 transforms on bytes."""

    def __init__(self, source: Any) -> None:
        self.source, self.in_memory = source, hasattr(source, "data")
        crop = v2.RandomCrop(32, 4) if self.in_memory else v2.RandomResizedCrop(224)
        ending = v2.ToDtype(torch.float32, scale=True), v2.Normalize(MEAN, STD, inplace=True)
        before, after = further_steps(DATA)
        self.transform = v2.Compose([crop, v2.RandomHorizontalFlip(), *before, *ending, *after])
        self.samples = None if self.in_memory else source.samples

    def __len__(self) -> int:
        return len(self.source)

    def __getitem__(self, index: int) -> tuple[torch.Tensor, int]:
        if self.in_memory:
            image = torch.from_numpy(self.source.data[index]).permute(2, 0, 1)
            return self.transform(image), self.source.targets[index]
        path, label = self.samples[index]
        return self.transform(io.decode_image(path, "RGB")), label


class Spdl:
    """FFmpeg decodes, crops, scales and flips; arrays are cut with NumPy. Further steps are v2's,
    and a batch is normalized at once."""

    def __init__(self, source: Any) -> None:
        import spdl.io
        import spdl.pipeline

        self.source, self.spdl, self.in_memory = source, spdl, hasattr(source, "data")
        self.samples = None if self.in_memory else source.samples
        self.before, self.after = (v2.Compose(s) if s else None for s in further_steps(DATA))
        self.frame = torch.empty(0, 384, 512)
        self.mean, self.std = (255 * torch.tensor(part).view(3, 1, 1) for part in (MEAN, STD))

    def load(self, index: int) -> tuple[Any, int]:
        flips = random.random() < 0.5
        if self.in_memory:
            padded, top, left = np.zeros((40, 40, 3), np.uint8), *random.choices(range(9), k=2)
            padded[4:36, 4:36] = self.source.data[index]
            image = padded[top : top + 32, left : left + 32][:, :: -1 if flips else 1]
            return image, self.source.targets[index]
        top, left, height, width = v2.RandomResizedCrop.get_params(
            self.frame, (0.08, 1), (3 / 4, 4 / 3)
        )
        steps = f"crop={width}:{height}:{left}:{top},scale=224:224:flags=bilinear,format=rgb24"
        packets = self.spdl.io.demux_image(self.samples[index][0])
        frames = self.spdl.io.decode_packets(packets, filter_desc=steps + ",hflip" * flips)
        return frames, self.samples[index][1]

    def batch(self, indices: list[int]) -> tuple[torch.Tensor, torch.Tensor]:
        images, targets = zip(*map(self.load, indices), strict=True)
        if self.in_memory:
            pixels = torch.from_numpy(np.stack(images))
        else:
            pixels = self.spdl.io.to_torch(self.spdl.io.convert_frames(list(images)))
        planes = pixels.permute(0, 3, 1, 2)
        if self.before:
            planes = torch.stack([self.before(image.contiguous()) for image in planes])
        planes = planes.to(torch.float32, memory_format=torch.contiguous_format)
        planes.sub_(self.mean).div_(self.std)
        for image in planes if self.after else ():
            image.copy_(self.after(image))
        return planes, torch.tensor(targets)

    def __iter__(self) -> Iterator[Any]:
        order = [part.tolist() for part in torch.randperm(len(self.source)).split(BATCH)]
        builder = self.spdl.pipeline.PipelineBuilder().add_source(order).pipe(self.batch)
        pipeline = builder.add_sink(2).build(num_threads=1)
        with pipeline.auto_stop():
            yield from pipeline


LOADERS = {"stock": stock, "v2": lambda data: stock(AsTensors(data)), "SPDL": Spdl, "ours": ours}
LOADERS["cached"] = lambda data: ours(data, "memory")


def resident_mib() -> float:
    return int(Path("/proc/self/statm").read_text().split()[1]) / 256


@functools.cache
def loader_of(name: str, repeats: int) -> tuple[Iterable[Any], int]:
    dataset = getattr(image_data, DATA)()
    if repeats > 1:
        dataset = torch.utils.data.Subset(dataset, np.arange(repeats * len(dataset)) % len(dataset))
    return LOADERS[name](dataset), len(dataset)


def epoch(name: str, repeats: int) -> dict[str, float]:
    (loader, count), images, peak = loader_of(name, repeats), 0, 0.0
    began = time.process_time()
    for number, (pixels, _) in enumerate(loader):
        images += len(pixels)
        peak = max(peak, resident_mib()) if number % max(1, count // (8 * BATCH)) == 0 else peak
    assert images == count
    return {"rate": images / (time.process_time() - began), "peak": peak}


if __name__ == "__main__":
    torch.set_num_threads(1)  # Idle threads spin, which would count against the others.
    serve(lambda repeats: epoch(sys.argv[1], repeats))
