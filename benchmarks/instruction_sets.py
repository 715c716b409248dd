"""CPU microseconds an image of the native loader with each x86 instruction set that this processor
has, in turns. libjpeg-turbo keeps its own choice."""

import ctypes
import statistics
import time

import torch
from torch.utils.data import DataLoader

import autotrainer
import image_data

ROUNDS = 5
# Highway's bits of all targets that are better than each of these.
RULED_OUT = {"the best": 0, "AVX2": 0x1FF, "SSE4": 0x7FF}


def microseconds(loader: DataLoader, ruled_out: int) -> float:
    ctypes.CDLL("libhwy.so.1")["_ZN3hwy14DisableTargetsEl"](ctypes.c_int64(ruled_out))
    began = time.process_time()
    count = sum(len(images) for images, _ in loader)
    return 1e6 * (time.process_time() - began) / count


if __name__ == "__main__":
    torch.set_num_threads(1)
    image_data.write_photos()
    for name in "photos", "hand_written", "timm_deit":
        loader = autotrainer.fast_loader(DataLoader(getattr(image_data, name)(), 64, shuffle=True))
        rounds = [
            [microseconds(loader, bits) for bits in RULED_OUT.values()] for _ in range(ROUNDS)
        ]
        medians = map(statistics.median, zip(*rounds, strict=True))
        print(name, *(f"{kind}: {each:.0f}" for kind, each in zip(RULED_OUT, medians, strict=True)))
