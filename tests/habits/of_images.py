"""What scripts do with data sets of their own that read and transform images."""

import pickle
import random

import torch
from PIL import Image, ImageOps
from torch.utils import data
from torchvision import transforms

from habits.catalogue import LOADER, habit
from habits.of_loaders import epoch, epochs, load
from pictures import picture


class Files(data.Dataset):
    def __init__(self, folder, *steps):
        self.paths = [folder / f"{number}.{'png' if number % 5 else 'jpg'}" for number in range(8)]
        for number, path in enumerate(self.paths):
            picture(40, 30, number).save(path)
        ending = transforms.ToTensor(), transforms.Normalize([0.5] * 3, [0.3] * 3)
        self.transform = transforms.Compose([transforms.Resize((16, 16)), *steps, *ending])

    def __len__(self):
        return 48

    def open(self, index):
        return Image.open(self.paths[index % 8]).convert("RGB")

    def __getitem__(self, index):
        return self.transform(self.open(index)), index % 5


def augmented(script, kind=Files):
    steps = transforms.ColorJitter(0.4), transforms.RandomRotation(30), transforms.RandAugment()
    dataset = kind(script.folder, *steps)
    dataset.chance = random.Random(0)  # It keeps added workers away, which draw other numbers.
    return dataset


@habit(LOADER)
def augments_images_in_its_own_data_set(script):
    load(script, augmented(script))
    epochs(script, lambda _: None)


@habit(LOADER)
def edits_a_transform_within_an_epoch(script):
    steps = load(script, Files(script.folder)).transform.transforms
    epoch(script, lambda step: steps[-1].mean.__setitem__(0, step / 9))
    epoch(script, lambda step: step == 3 and steps.insert(1, ImageOps.mirror))


@habit(LOADER)
def prints_and_pickles_its_transforms(script):
    dataset, seen = load(script, augmented(script)), []
    epoch(script, lambda _: seen.append(repr(pickle.loads(pickle.dumps(dataset.transform)))))
    return seen


@habit(LOADER)
def keeps_transformed_images_in_memory(script):
    class Keeping(Files):
        def __getitem__(self, index):
            if index not in self.kept:
                self.kept[index] = super().__getitem__(index)
            return self.kept[index]

    (dataset := augmented(script, Keeping)).kept = {}
    load(script, dataset)
    epochs(script, lambda _: None)
    return dataset.kept


@habit(LOADER)
def replaces_a_bad_file_by_the_next(script):
    class Skipping(Files):
        def __getitem__(self, index):
            try:
                image = self.open(index)
            except OSError:
                return self[index + 1]
            return self.transform(image), index % 5

    dataset = augmented(script, Skipping)
    for path in dataset.paths[4:6]:
        path.write_bytes(path.read_bytes()[:-200])
    load(script, dataset)
    epoch(script)


@habit(LOADER)
def adds_noise_to_the_transformed_image(script):
    class Noisy(Files):
        def __getitem__(self, index):
            image, label = super().__getitem__(index)
            return image.add_(self.chance.random()), torch.tensor(label)

    load(script, augmented(script, Noisy))
    epoch(script)


@habit(LOADER)
def transforms_images_in_workers_of_its_own(script):
    load(script, augmented(script), num_workers=1, worker_init_fn=random.seed)
    epochs(script, lambda _: None)
