"""Checks that an installed wheel tunes and trains, on the libraries that it carries.

With `--images`, it also decodes JPEG and PNG after Pillow and torchvision have loaded their own.
"""

import re
import sys
import tempfile
from pathlib import Path

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CARRIED = ("hwloc", "spdlog", "fmt", "yaml-cpp", "jpeg", "png")


def loaded_libraries():
    pattern = rf"(/.*/lib(?:{'|'.join(CARRIED)})[^/\n]*)$"
    return set(map(Path, re.findall(pattern, Path("/proc/self/maps").read_text(), re.M)))


def load_autotrainer():
    others = loaded_libraries()
    import autotrainer._base._native

    package = Path(autotrainer.__file__).resolve().parent
    assert package.is_relative_to(Path(sys.prefix).resolve()), package
    ours = loaded_libraries() - others
    assert {library.parent for library in ours} == {package}, ours
    for name in ("hwloc", "yaml-cpp", "jpeg", "png"):  # The others may be compiled in.
        assert any(name in library.name for library in ours), (name, ours)
    return autotrainer


def train(autotrainer):
    x = torch.randn(512, 16)
    y = (x[:, 0] > 0).long()
    model = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 2))
    loader = DataLoader(TensorDataset(x, y), batch_size=32, shuffle=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-2)
    model, loader, optimizer = autotrainer.prepare(model, loader, optimizer, autotune=3)
    assert autotrainer.last_report() is not None
    for _ in range(10):
        for inputs, targets in loader:
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), targets).backward()
            optimizer.step()
    assert (model(x).argmax(1) == y).float().mean() > 0.95


def image_loader(folder):
    from torchvision import datasets, io, transforms

    (folder / "class").mkdir()
    for name in ("a.jpg", "b.png"):
        transforms.ToPILImage()(torch.rand(3, 32, 32)).save(folder / "class" / name)
        io.read_image(str(folder / "class" / name))
    return DataLoader(datasets.ImageFolder(folder, transforms.PILToTensor()), 2)


def decode(autotrainer, stock):
    expected = next(iter(stock))[0]
    fast = autotrainer.fast_loader(stock)
    assert fast is not stock
    # A file that our decoders refused would go to Pillow, and be converted there.
    sys.modules["PIL.Image"].Image.convert = None
    assert torch.equal(next(iter(fast))[0], expected)


with tempfile.TemporaryDirectory() as folder:
    torch.manual_seed(0)
    images = image_loader(Path(folder)) if "--images" in sys.argv else None
    installed = load_autotrainer()
    train(installed)
    if images is not None:
        decode(installed, images)
