"""What scripts do to their loaders and data sets."""

import copy
import itertools
import pickle
import random
import threading
from collections import namedtuple

import numpy as np
import torch
from torch.nn import functional
from torch.utils import data
from torch.utils.data import ConcatDataset, DataLoader, Dataset, Subset, TensorDataset

from habits.catalogue import BATCH, LOADER, habit, samples
from support import seed_everything

COUNT = 48
Example = namedtuple("Example", "image label")


class Pictures(Dataset):
    """A hand-written data set, whose `transform` gets the data set and an image."""

    def __init__(self, transform=lambda _, image: image, **attributes):
        self.images, labels = samples(COUNT)
        self.labels, self.transform = labels.numpy(), transform
        vars(self).update(attributes)

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, index):
        return self.transform(self, self.images[index]), self.labels[index]

    def set_epoch(self, epoch):
        self.epoch = epoch


def tensors():
    return TensorDataset(*samples(COUNT))


def load(script, dataset, **options):
    """Prepare the script with a loader of six batches, and return the data set."""
    if script.per_sample:  # The ranks' batches must add up to those of one process.
        options = {"batch_size": script.loader.batch_size, "shuffle": False, **options}
    if "batch_sampler" not in options:
        options = {"batch_size": 8, "shuffle": "sampler" not in options, **options}
    script.loader = DataLoader(dataset, **options)
    script.prepare()
    return dataset


def epoch(script, after_step=lambda step: None):
    for step, batch in enumerate(script.loader):
        script.backward(*batch)
        script.update()
        after_step(step)


def epochs(script, after_each, count=2):
    for number in range(count):
        epoch(script)
        after_each(number)


def blurred(dataset, image):
    return functional.interpolate(functional.interpolate(image[None], dataset.size), 16)[0]


@habit(LOADER, on_ranks=True)
def resizes_progressively(script):
    dataset = load(script, Pictures(blurred, size=4))
    epochs(script, lambda _: setattr(dataset, "size", 2 * dataset.size), 3)


@habit(LOADER)
def picks_a_scale_every_few_batches(script):
    dataset = load(script, Pictures(blurred, size=16))
    epoch(script, lambda step: step % 3 == 1 and setattr(dataset, "size", random.randint(2, 12)))


@habit(LOADER, on_ranks=True)
def tells_a_joined_data_set_the_epoch(script):
    dataset = Pictures(lambda self, image: image + self.epoch, epoch=0)
    joined = ConcatDataset([Subset(dataset, range(BATCH)), Subset(dataset, range(BATCH, COUNT))])
    load(script, joined)
    epochs(script, lambda number: dataset.set_epoch(number + 1))


@habit(LOADER)
def turns_mixup_off_in_the_collate_function(script):
    class Mixup:
        is_enabled = True

        def __call__(self, rows):
            x, y = data.default_collate(rows)
            return (0.7 * x + 0.3 * x.flip(0) if self.is_enabled else x), y

    load(script, tensors(), collate_fn=Mixup())
    epoch(script, lambda step: setattr(script.loader.collate_fn, "is_enabled", step < 2))


@habit(LOADER, on_ranks=True)
def assigns_another_collate_function(script):
    def negated(rows):
        x, y = data.default_collate(rows)
        return -x, y

    load(script, tensors())
    epochs(script, lambda _: setattr(script.loader, "collate_fn", negated))


@habit(LOADER, on_ranks=True)
def swaps_the_transform_behind_a_split(script):
    part = load(script, data.random_split(Pictures(), [40, 8])[0])
    epochs(script, lambda _: setattr(part.dataset, "transform", lambda _, image: image.flip(2)))


@habit(LOADER, on_ranks=True)
def anneals_a_strength_in_a_closure(script):
    schedule = {"strength": 1.0}
    load(script, Pictures(lambda _, image: image * schedule["strength"]))
    epoch(script, lambda step: schedule.update(strength=1 / (1 + step // 2)))


@habit(LOADER)
def writes_pseudo_labels_into_a_tensor(script):
    labels = load(script, tensors()).tensors[1]
    epoch(script, lambda step: step == 2 and labels.copy_(labels.roll(1)))


@habit(LOADER)
def writes_pseudo_labels_through_numpy(script):
    labels = load(script, tensors()).tensors[1].numpy()
    epoch(script, lambda step: step == 2 and labels.fill(3))


@habit(LOADER)
def replaces_the_tensors_within_an_epoch(script):
    dataset = load(script, tensors())
    epoch(script, lambda step: step == 1 and setattr(dataset, "tensors", samples(COUNT)))


@habit(LOADER)
def labels_with_the_model_that_trains(script):
    class Distilled(Pictures):
        def __getitem__(self, index):
            return self.images[index], script.model.head.bias.detach().argmax()

    load(script, Distilled())
    epoch(script)


@habit(LOADER, on_ranks=True)
def grows_the_labelled_pool(script):
    pool = load(script, Subset(tensors(), list(range(24))))
    epochs(script, lambda number: pool.indices.extend(range(24 + 8 * number, 32 + 8 * number)), 3)
    return len(script.loader)


@habit(LOADER)
def appends_to_a_replay_buffer_while_reading_it(script):
    buffer = load(script, list(zip(*samples(COUNT), strict=True)))
    for _ in range(2):
        epoch(script, lambda step: step % 3 == 2 and buffer.extend(zip(*samples(2), strict=True)))


@habit(LOADER)
def reweights_the_sampler_by_the_loss(script):
    sampler = data.WeightedRandomSampler(torch.ones(COUNT), 32)
    load(script, tensors(), sampler=sampler)
    for _ in range(2):
        epoch(script, lambda step: sampler.weights[: 8 * step].mul_(0.1))


@habit(LOADER)
def mines_hard_examples_into_the_samplers_list(script):
    order = list(range(COUNT))
    load(script, tensors(), sampler=order)
    epoch(script, lambda step: step == 2 and order.reverse())


@habit(LOADER)
def samples_by_the_last_loss(script):
    class ByLoss:
        def __iter__(self):
            for _ in range(4):
                first = 8 * (len(script.losses) % 5)
                yield list(range(first, first + 8))

    load(script, tensors(), batch_sampler=ByLoss())
    epoch(script)


@habit(LOADER, on_ranks=True)
def grows_the_batch_of_the_batch_sampler(script):
    load(script, tensors(), batch_size=(size := script.loader.batch_size // 4))
    order = script.loader.batch_sampler
    epoch(script, lambda step: step == 2 and setattr(order, "batch_size", 3 * size))
    epoch(script)


@habit(LOADER)
def calls_set_epoch_on_a_distributed_sampler(script):
    dataset = tensors()
    load(script, dataset, sampler=data.DistributedSampler(dataset, 1, 0))
    epochs(script, lambda number: script.loader.sampler.set_epoch(number + 1))


@habit(LOADER)
def shares_one_generator_between_loader_and_loop(script):
    chance, noise = torch.Generator().manual_seed(1), []
    load(script, tensors(), generator=chance)
    for _ in range(2):
        epoch(script, lambda _: noise.append(torch.rand((), generator=chance)))
    return noise


@habit(LOADER)
def augments_with_a_generator_of_its_own(script):
    chance = np.random.default_rng(0)
    load(script, Pictures(lambda _, image: image + chance.normal()))
    epochs(script, lambda _: None)
    return chance.random()


@habit(LOADER)
def augments_with_numpys_global_generator(script):
    load(script, Pictures(lambda _, image: torch.tensor(np.random.rand())))
    drawn = torch.cat([x for _ in range(2) for x, _ in script.loader])
    seed_everything()
    return len(drawn.unique())


@habit(LOADER)
def caches_samples_and_reads_the_hit_count(script):
    class Cached(Pictures):
        def __getitem__(self, index):
            self.hits += index in self.cache
            return self.cache.setdefault(index, super().__getitem__(index))

    dataset = load(script, Cached(cache={}, hits=0))
    epochs(script, lambda _: None)
    return dataset.hits, list(dataset.cache)


@habit(LOADER)
def reads_from_an_npz_file(script):
    class Stored(Pictures):
        def __getitem__(self, index):
            return self.file["images"][index], self.labels[index]

    np.savez(script.folder / "images.npz", images=samples(COUNT)[0].numpy())
    load(script, Stored(file=np.load(script.folder / "images.npz")))
    epoch(script)


@habit(LOADER)
def rewrites_its_files_between_epochs(script):
    path = script.folder / "offset.txt"
    path.write_text("0")
    load(script, Pictures(lambda _, image: image + int(path.read_text())))
    epochs(script, lambda _: path.write_text("1"))


@habit(LOADER)
def has_a_worker_init_fn_and_no_workers(script):
    load(script, tensors(), worker_init_fn=lambda _: 1 / 0)
    epoch(script)


@habit(LOADER)
def asks_which_worker_it_is(script):
    load(script, Pictures(lambda _, image: image * (1 + bool(data.get_worker_info()))))
    epoch(script)


@habit(LOADER, on_ranks=True)
def reads_two_passes_at_once(script):
    load(script, tensors())
    for (x, y), (other, _) in zip(script.loader, script.loader, strict=True):
        script.backward((x + other) / 2, y)
        script.update()


@habit(LOADER, on_ranks=True)
def validates_on_the_training_loader_within_an_epoch(script):
    load(script, tensors())
    seen = []
    epoch(script, lambda step: step == 2 and seen.extend(y for _, y in script.loader))
    return seen


@habit(LOADER, on_ranks=True)
def peeks_and_breaks_out_early(script):
    load(script, tensors())
    first = next(iter(script.loader))
    for _ in range(2):
        script.train(3)
    return first


@habit(LOADER, on_ranks=True)
def skips_batches_to_resume_and_asks_the_iterator_its_length(script):
    load(script, tensors(), drop_last=True, batch_size=10)
    batches = iter(script.loader)
    return len(batches), list(itertools.islice(batches, 2, None)), next(batches, "ended")


@habit(LOADER)
def reads_on_a_thread_of_its_own(script):
    load(script, tensors())
    seen = []
    thread = threading.Thread(target=seen.extend, args=[script.loader])
    thread.start()
    thread.join()
    return seen


@habit(LOADER, on_ranks=True)
def copies_and_pickles_the_loader_within_an_epoch(script):
    load(script, tensors())
    batches = iter(script.loader)
    first = next(batches), next(batches)
    twins = copy.deepcopy(script.loader), pickle.loads(pickle.dumps(script.loader))
    return first, [list(twin) for twin in twins], list(batches)


@habit(LOADER)
def rebuilds_the_loader_from_its_attributes(script):
    load(script, tensors())
    epoch(script)
    old = script.loader
    names = "sampler", "collate_fn", "drop_last", "worker_init_fn"
    script.loader = type(old)(
        old.dataset, 2 * old.batch_size, **{n: getattr(old, n) for n in names}
    )
    epoch(script)


@habit(LOADER)
def edits_its_batches_in_place(script):
    dataset = load(script, tensors())
    for x, y in script.loader:
        script.backward(x.mul_(2), y)
    return dataset.tensors


@habit(LOADER)
def yields_named_tuples_and_strings(script):
    rows = [{"pair": Example(x, int(y)), "id": f"{y}"} for x, y in zip(*samples(24), strict=True)]
    load(script, rows)
    return [(batch["pair"].image, batch["pair"].label, batch["id"]) for batch in script.loader]


@habit(LOADER)
def batches_in_the_data_set(script):
    order = data.BatchSampler(data.RandomSampler(range(COUNT)), 8, drop_last=False)
    load(script, tensors(), sampler=order, batch_size=None)
    epoch(script)


@habit(LOADER)
def learns_its_inputs(script):
    images = load(script, tensors()).tensors[0]
    epoch(script, lambda step: step == 1 and images.requires_grad_())
    return images.grad


@habit(LOADER)
def skips_a_batch_with_a_corrupt_sample(script):
    load(script, tensors(), sampler=[*range(20), COUNT, *range(20, 39)])
    batches, skipped = iter(script.loader), []
    for step in range(len(script.loader)):
        try:
            script.backward(*next(batches))
        except IndexError:
            skipped.append(step)
    return skipped


@habit(LOADER, raises=KeyError)
def has_a_sample_that_raises(script):
    class Gappy(Pictures):
        def __getitem__(self, index):
            return {}[index] if index == 30 else super().__getitem__(index)

    load(script, Gappy(), shuffle=False)
    epoch(script)
