"""Native parts inside a data set's own code, which must see and get what it does under stock."""

import copy
import importlib.util
import io
import itertools
import pickle
import random
import re
import threading

import numpy as np
import pytest
import torch
from PIL import Image, ImageDraw, ImageFile, ImageOps
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, get_worker_info
from torchvision import datasets, tv_tensors
from torchvision import transforms as v1
from torchvision.transforms import v2

import autotrainer
from autotrainer._data._images import _stand_ins, _unread
from autotrainer._data._loader import is_native_whole
from autotrainer._data._parts import _batch, _threads
from pictures import (
    Photos,
    assert_as_stock,
    epoch,
    native_parts,
    picture,
    seeded_epochs,
    stock_parts,
    write_photos,
)
from support import ROOT


def augment(*more):
    return v1.Compose([v1.RandomResizedCrop(16), v1.ColorJitter(0.4), *more, v1.ToTensor()])


@pytest.fixture(autouse=True)
def _never_slow(monkeypatch):
    """On a busy machine, a batch would otherwise be watched for threads, and get no stand-ins."""
    monkeypatch.setattr(_threads, "_LEAST_SECONDS", 1e9)


@pytest.fixture
def root(tmp_path):
    return write_photos(tmp_path)


@pytest.fixture
def stand_ins(monkeypatch):
    """Counts the tensors that stand in for images."""
    made, make = [], _stand_ins.stand_in_for
    monkeypatch.setattr(_stand_ins, "stand_in_for", lambda job: made.append(1) or make(job))
    return made


@pytest.fixture
def decoded_by_pillow(monkeypatch):
    decoded, prepare = [], ImageFile.ImageFile.load_prepare
    monkeypatch.setattr(
        ImageFile.ImageFile, "load_prepare", lambda self: decoded.append(1) or prepare(self)
    )
    return decoded


def load_everyday():
    spec = importlib.util.spec_from_file_location("everyday", ROOT / "benchmarks/everyday.py")
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


EVERYDAY = load_everyday()


@pytest.mark.parametrize("name", EVERYDAY.pipelines(None, 0, 0))
def test_everyday_pipelines_are_native_and_give_stocks_batches(name, root, capfd):
    arguments = EVERYDAY.pipelines(root, 24, 40)[name]()
    if is_native_whole(DataLoader(**arguments)):
        images, labels = epoch(autotrainer.fast_loader(DataLoader(batch_size=4, **arguments)))
        expected = epoch(DataLoader(batch_size=4, **arguments))
        assert (images.shape, labels.tolist()) == (expected[0].shape, expected[1].tolist())
        # Whole batches have random numbers of their own, so the same steps run as parts too.
        arguments["collate_fn"] = lambda samples: torch.utils.data.default_collate(samples)
    assert_as_stock(batch_size=4, epochs=2, shuffle=True, **arguments)
    assert re.search(r"Native: (decoding|collation|gathering)", said := capfd.readouterr().out)
    assert "; it " not in said.rpartition("Native:")[2]


def test_files_are_decoded_natively_and_straight_into_the_batch(root, stand_ins, decoded_by_pillow):
    loader = autotrainer.fast_loader(DataLoader(Photos(root, augment(), repeats=2), 4))
    epoch(loader)
    assert len(decoded_by_pillow) == 1  # The first image is compared with stock's.
    assert len(stand_ins) == 16
    assert native_parts(loader) == [
        "decoding",
        "RandomResizedCrop",
        "ColorJitter",
        "ToTensor",
        "collation",
    ]


def test_an_unknown_step_splits_the_transforms_and_is_named_with_its_cost(root, capsys):
    steps = augment(ImageOps.mirror, v1.RandomRotation(9), v1.Lambda(lambda image: image))
    loader = assert_as_stock(Photos(root, steps))
    assert {"RandomResizedCrop", "RandomRotation"} <= set(native_parts(loader))
    assert list(stock_parts(loader)) == ["mirror", "Lambda", "ToTensor"]
    cost = r"mirror \([\d.e-]+ ms a sample; it has no native equivalent\)"
    assert len(re.findall(cost, capsys.readouterr().out)) == 1


def with_file(dataset, path):
    with path.open("rb") as file, Image.open(file) as image:
        converted = image.convert("RGB")
    return dataset.transform(converted), image.getpixel((1, 1))


def drawn_on(dataset, path):
    image = Image.open(path).convert("RGB")
    ImageDraw.Draw(image).rectangle((5, 5, 40, 40), "red")
    return dataset.transform(image)


def drafted(dataset, path):
    (image := Image.open(path)).draft("RGB", (20, 20))
    return dataset.transform(image.convert("RGB"))


def drafted_too_late(dataset, path):
    converted = (image := Image.open(path)).convert("RGB")
    image.draft("L", (20, 20))
    return dataset.transform(image), dataset.transform(converted)


def changed_afterwards(dataset, path):
    image = Image.open(path).convert("RGB").copy()
    first = dataset.transform(image)
    image.paste("blue", (0, 0, 50, 50))
    return first, dataset.transform(image)


def with_a_mask_by_the_same_seed(dataset, path):
    geometry = v1.Compose([v1.RandomResizedCrop(16), v1.RandomRotation(30), v1.PILToTensor()])
    image, seed = Image.open(path).convert("RGB"), random.getrandbits(30)
    pair = []
    for each in image, Image.open(path).quantize(4):  # A palette image is left to torchvision.
        torch.manual_seed(seed)
        pair.append(geometry(each))
    return pair


READS = {
    "unconverted": lambda self, path: self.transform(Image.open(path)),
    "grey": lambda self, path: self.transform(Image.open(path).convert("L")),
    "grey and back": lambda self, path: self.transform(
        Image.open(path).convert("L").convert("RGB")
    ),
    "twice": lambda self, path: self.transform(Image.open(path).convert("RGB").convert("RGB")),
    "bytes": lambda self, path: self.transform(Image.open(io.BytesIO(path.read_bytes()))),
    "array": lambda _, path: np.array(Image.open(path).convert("RGB"))[:9, :9],
    "temporary": lambda _, path: Image.open(path).convert("RGB").load()[2, 3],
    "type": lambda _, path: type(Image.open(path).convert("RGB")) is Image.Image,
    "pickled": lambda self, path: self.transform(
        pickle.loads(pickle.dumps(Image.open(path).convert("RGB")))
    ),
    "upright": lambda self, path: self.transform(
        ImageOps.exif_transpose(Image.open(path).convert("RGB"))
    ),
    "two views": lambda self, path: [*map(self.transform, [Image.open(path).convert("RGB")] * 2)],
    **{
        f.__name__: f
        for f in (
            with_file,
            drawn_on,
            drafted,
            drafted_too_late,
            changed_afterwards,
            with_a_mask_by_the_same_seed,
        )
    },
}


@pytest.mark.filterwarnings(
    "error::pytest.PytestUnraisableExceptionWarning", "error::ResourceWarning"
)
@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("name", READS)
def test_every_way_to_read_an_image(name, kind, root):
    for path in root.glob("*/*"):
        Image.open(path).copy().save(path, kind)
    assert_as_stock(Photos(root, augment(), READS[name]), 2)


@pytest.mark.parametrize(
    ("mode", "options"),
    [
        *((mode, {"format": "JPEG"}) for mode in ("L", "CMYK")),
        ("RGB", {"format": "JPEG", "progressive": True}),
        ("RGB", {"format": "JPEG", "restart_marker_blocks": 3}),
        *((mode, {"format": "PNG"}) for mode in ("RGBA", "L", "LA", "P", "1", "I;16")),
        ("P", {"format": "PNG", "transparency": 3}),
        ("RGBA", {"format": "WEBP"}),
        ("RGB", {"format": "WEBP", "lossless": True}),
        *(("RGB", {"format": kind}) for kind in ("BMP", "TIFF", "GIF")),
    ],
)
@pytest.mark.parametrize("target", ["RGB", "L"])
def test_every_kind_of_file(root, mode, options, target):
    for path in root.glob("*/*"):
        image = Image.open(path).convert("L" if mode == "I;16" else "RGBA")
        if mode == "RGBA":
            image.putalpha(image.getchannel("R"))
        image.convert(mode).save(path, **options)
    assert_as_stock(
        Photos(root, augment(), lambda s, p: s.transform(Image.open(p).convert(target)))
    )


USES = {
    "copied": lambda x: torch.tensor(x),
    "constructed": lambda x: torch.Tensor(x),
    "as a tensor": lambda x: torch.as_tensor(x, dtype=torch.float64),
    "as an array": lambda x: np.asarray(x),
    "changed in place": lambda x: x.mul_(2),
    "assigned from": lambda x: torch.zeros(2, *x.shape).index_put_((torch.tensor(0),), x),
    "in a list": lambda x: torch.stack(tensors=[x, x]),
    "deep copy": copy.deepcopy,
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "wrapped": tv_tensors.Image,
    "a subclass": lambda x: x.as_subclass(tv_tensors.Image),
    "a parameter": lambda x: nn.Parameter(x).detach(),
    "exchanged": torch.from_dlpack,
    "transformed": v1.Compose([v1.RandomErasing()]),
    "as a pattern": lambda x: (
        tv_tensors.wrap(torch.ones(3, 2, 2), like=x) if isinstance(x, tv_tensors.Image) else x
    ),
    "by a layer": lambda x: nn.functional.avg_pool2d(x, 2),
    "printed": lambda x: len(repr(x)),
    "beside None": lambda x: {"image": x, "others": (x, [x])},
}


@pytest.mark.filterwarnings("ignore:To copy construct")
@pytest.mark.parametrize("ending", [[v1.ToTensor()], [v2.ToImage(), v2.ToDtype(torch.float32)]])
@pytest.mark.parametrize("name", USES)
def test_any_use_of_an_image_that_is_not_computed_yet(name, ending, root, stand_ins):
    def read(self, path):
        image = self.transform(Image.open(path))
        return USES[name](image) if path in self.paths[6:] else image  # The first six are watched.

    assert_as_stock(Photos(root, v1.Compose([v1.RandomCrop(16), *ending]), read))
    assert stand_ins


def test_code_that_asks_for_a_type_gets_real_tensors(root, stand_ins):
    def read(self, path):
        return type(self.transform(Image.open(path))) is torch.Tensor

    assert_as_stock(Photos(root, augment(), read))
    assert not stand_ins


def as_a_tensor(image):
    return image if type(image) is torch.Tensor else v1.ToTensor()(image)


def checking_late(self, path):
    image = self.transform(Image.open(path))
    return as_a_tensor(image) if path == self.paths[-1] else image


def through_data(self, path):
    (holder := torch.zeros(())).data = self.transform(Image.open(path))
    return holder


@pytest.mark.parametrize("read", [checking_late, through_data])
def test_code_that_could_see_a_stand_in_gets_none(root, read, stand_ins):
    assert_as_stock(Photos(root, augment(), read))
    assert not stand_ins


def test_waiting_images_hold_bounded_memory_and_a_crop_only_its_part(monkeypatch):
    held, make = [], _stand_ins.stand_in_for
    monkeypatch.setattr(_stand_ins, "stand_in_for", lambda job: held.append(job) or make(job))
    monkeypatch.setattr(_batch, "_MOST_WAITING_BYTES", 100_000)
    computed, compute = [], _stand_ins.compute
    monkeypatch.setattr(
        _stand_ins, "compute", lambda x, n: computed.append(len(x)) or compute(x, n)
    )

    class Patches(list):
        def __getitem__(self, index):
            return steps(super().__getitem__(index))

    steps = v1.Compose([v1.RandomCrop(80), v1.RandomHorizontalFlip(), v1.ToTensor()])
    assert_as_stock(Patches([picture(900, 600)] * 30), 10)
    assert {job.source_bytes for job in held} == {80 * 80 * 4}
    assert max(computed) == 4


def test_decoding_is_not_put_off_for_code_that_reads_the_pixels_itself(root, monkeypatch):
    put_off, calls = _unread.put_off, []
    monkeypatch.setattr(_unread, "put_off", lambda *given: calls.append(1) or put_off(*given))
    assert_as_stock(Photos(root, None, READS["array"]))
    assert len(calls) == 3


def test_a_reading_thread_never_rewinds_the_generators(root, monkeypatch):
    monkeypatch.setattr(random, "setstate", None)
    loader, batches = autotrainer.fast_loader(DataLoader(Photos(root, augment()), 3)), []
    thread = threading.Thread(target=batches.extend, args=[loader])
    thread.start()
    thread.join()
    assert (len(batches), stock_parts(loader)) == (4, {})


def test_anything_may_pass_through_a_compose(root):
    class Attributes(dict):
        __getattr__ = dict.__getitem__

    steps = v1.Compose([Attributes, lambda sample: sample.size])
    assert_as_stock(
        Photos(root, steps, lambda self, path: self.transform({"size": len(path.name)}))
    )


def test_a_default_device_and_the_type_of_stacked_images_are_followed(root):
    batches = iter(autotrainer.fast_loader(DataLoader([1, 2])))
    with torch.device("meta"):
        assert next(batches).is_meta
    with tv_tensors.set_return_type("TVTensor"):
        dataset = Photos(root, v2.Compose([v2.RandomCrop(9), v2.ToImage()]))
        batches = autotrainer.fast_loader(DataLoader(dataset, 3))
        assert {type(images) for images, _ in batches} == {tv_tensors.Image}


def test_what_the_data_set_keeps_is_ordinary_afterwards(root, stand_ins):
    def read(self, path):
        self.kept.append((image := Image.open(path).convert("RGB"), self.transform(image)))
        return self.kept[-1][1]

    (dataset := Photos(root, augment(), read)).kept = []
    images, _ = epoch(autotrainer.fast_loader(DataLoader(dataset, 3)))
    for path in dataset.paths:
        path.unlink()
    assert stand_ins
    assert all(type(x) is torch.Tensor and "load" not in vars(image) for image, x in dataset.kept)
    assert torch.equal(torch.stack([x for _, x in dataset.kept]), images)


def test_a_collate_fn_gets_ordinary_samples(root, stand_ins):
    def collate(samples):
        assert all(vars(image) == {} and not image.is_shared() for image, _ in samples)
        return torch.utils.data.default_collate(samples[::-1])

    assert_as_stock(Photos(root, augment()), collate_fn=collate)
    assert stand_ins


def test_the_programs_objects_and_classes_are_untouched(root):
    transform = augment(v1.RandAugment())
    classes = v1.Compose, v1.ToTensor, v2.Compose, Image.Image
    look = lambda: (repr(transform), pickle.dumps(transform), [dict(vars(c)) for c in classes])  # noqa: E731
    look()  # Pickling notes each class's slots.
    before = look()
    for _ in autotrainer.fast_loader(DataLoader(Photos(root, transform), 3)):
        assert look() == before


def test_another_thread_keeps_stock_while_a_batch_is_made(root, decoded_by_pillow):
    def read(self, path):
        thread = threading.Thread(target=lambda: self.transform(Image.open(path).convert("RGB")))
        thread.start()
        thread.join()
        return 0

    epoch(autotrainer.fast_loader(DataLoader(Photos(root, augment(), read), 3)))
    assert len(decoded_by_pillow) == 12


EDITS = {
    "attribute": lambda t: setattr(t.transforms[0], "size", (9, 9)),
    "list": lambda t: t.transforms.insert(1, v1.RandomInvert(1)),
    "in a container": lambda t: setattr(t.transforms[2].transforms[0], "p", 0),
    "tensor": lambda t: t.transforms[-1].mean.numpy().fill(3),
    "array": lambda t: t.transforms[-1].std.fill(3),
    "hook": lambda t: t.transforms[1].register_forward_hook(lambda _, given, __: given[0]),
    "method": lambda t: setattr(t.transforms[1], "forward", ImageOps.flip),
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_applies_to_the_very_next_sample(name, root):
    def batches(wrap):
        transform = augment(v1.RandomApply([v1.RandomInvert()]))
        transform.transforms.append(v1.Normalize(torch.zeros(3), np.ones(3)))

        def read(self, path):
            if path == self.paths[7]:
                EDITS[name](transform)
            return transform(Image.open(path))

        return seeded_epochs(wrap(DataLoader(Photos(root, None, read))))[0]

    torch.testing.assert_close(
        batches(autotrainer.fast_loader), batches(lambda stock: stock), rtol=0, atol=0
    )


def test_a_patched_class_or_table_is_left_to_its_code(root, monkeypatch):
    transform = v1.Compose([v2.RandAugment(), v1.RandomInvert(), v1.CenterCrop(9), v1.ToTensor()])
    loader = assert_as_stock(Photos(root, transform))
    monkeypatch.delitem(v2.RandAugment._AUGMENTATION_SPACE, "Solarize")
    monkeypatch.setattr(v1.RandomInvert, "forward", lambda _, image: ImageOps.flip(image))
    stock = DataLoader(loader.dataset, 3)
    torch.testing.assert_close(seeded_epochs(loader)[0], seeded_epochs(stock)[0], rtol=0, atol=0)
    assert list(stock_parts(loader)) == ["RandAugment", "RandomInvert"]


def test_a_library_that_computes_otherwise_is_noticed(root, monkeypatch, capsys):
    monkeypatch.setattr(v1.functional, "hflip", ImageOps.invert)
    loader = assert_as_stock(Photos(root, augment(v1.RandomHorizontalFlip(1))))
    assert "gave another result than its library" in capsys.readouterr().err
    assert "RandomHorizontalFlip" in stock_parts(loader)


def test_a_step_in_place_still_writes_to_the_data_sets_tensor():
    class Stored(list):
        def __getitem__(self, index):
            return steps(super().__getitem__(index))

    steps = v1.Compose([v1.CenterCrop(2), v1.Normalize(1, 1, inplace=True)])
    list(autotrainer.fast_loader(DataLoader(data := Stored([torch.zeros(1, 4, 4)] * 3))))
    assert next(iter(data)).sum() == -12


def damage(path, kind):
    picture(200, 200).save(path, kind)
    path.write_bytes(path.read_bytes()[:-900])


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("read", [None, READS["unconverted"]])
@pytest.mark.parametrize("kind", ["JPEG", "PNG"])
def test_a_bad_file_raises_with_its_path(root, kind, read, workers):
    damage(path := root / "class 2/cut.jpg", kind)
    loader = autotrainer.fast_loader(DataLoader(Photos(root, augment(), read), num_workers=workers))
    with pytest.raises(OSError, match=f"{re.escape(str(path))}.*truncated"):
        epoch(loader)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP"])
def test_a_data_set_still_catches_a_bad_file_where_it_opens_it(root, kind):
    def read(self, path):
        try:
            image = Image.open(path).convert("RGB")
        except OSError:
            image = Image.new("RGB", (30, 30), "red")
        return self.transform(image)

    damage(root / "class 2/cut.jpg", kind)
    assert_as_stock(Photos(root, augment(), read))


def test_an_image_that_is_too_small_raises_torchvisions_error(root):
    picture(8, 8).save(root / "class 2/small.jpg")
    dataset = Photos(root, v1.Compose([v1.RandomCrop(16), v1.ToTensor()]))
    with pytest.raises(ValueError, match="Required crop size"):
        epoch(autotrainer.fast_loader(DataLoader(dataset, 3)))


def note_worker(worker):
    get_worker_info().dataset.worker = worker + 10
    np.random.seed(worker)


def read_in_a_worker(self, path):
    return self.transform(Image.open(path)), self.worker, np.random.rand()


@pytest.mark.parametrize(
    "options", [{}, {"persistent_workers": True}, {"multiprocessing_context": "fork"}]
)
def test_workers_stay_and_run_the_parts(root, options, capfd):
    dataset = Photos(root, augment(), read_in_a_worker, repeats=2)
    options = {"num_workers": 2, "worker_init_fn": note_worker, "shuffle": True, **options}
    loader = assert_as_stock(dataset, epochs=2, **options)
    assert loader.worker_init_fn is note_worker
    assert capfd.readouterr().out.count("Native: decoding, RandomResizedCrop") == 1


def test_spawned_workers_run_the_parts_and_share_the_cache(root, capfd):
    dataset = datasets.ImageFolder(root, augment())
    options = {"num_workers": 1, "worker_init_fn": print, "multiprocessing_context": "spawn"}
    loader = assert_as_stock(dataset, cache="memory", **options)
    assert "Native: decoding" in capfd.readouterr().out
    epoch(here := autotrainer.fast_loader(DataLoader(dataset, 4), cache="memory"))
    assert here._parts.cache.opened().hits == len(loader.dataset)


class Shuffled(IterableDataset):
    """A stream that cannot start again, and holds some transformed images back."""

    def __init__(self, root):
        self.paths, self.transform = iter(sorted(root.glob("*/*")) * 2), augment()

    def __iter__(self):
        held = []
        for path in self.paths:
            held.append(self.transform(Image.open(path).convert("RGB")))
            if len(held) > 4:
                yield held.pop(random.randrange(4))
        yield from held


@pytest.mark.parametrize("options", [{"batch_size": 5}, {"batch_size": None}, {"num_workers": 1}])
def test_a_one_shot_stream_loses_no_batch(root, options, capfd):
    stock = seeded_epochs(DataLoader(Shuffled(root), **options))[0]
    ours = seeded_epochs(autotrainer.fast_loader(DataLoader(Shuffled(root), **options)))[0]
    torch.testing.assert_close(ours, stock, rtol=0, atol=0)
    assert "Native: decoding" in capfd.readouterr().out


def test_a_loader_within_a_data_set_and_a_pickled_loader(root):
    inner = autotrainer.fast_loader(
        DataLoader(datasets.ImageFolder(root, augment()), 2, collate_fn=list)
    )
    next(iter(inner))
    twin = pickle.loads(pickle.dumps(inner))

    def read(self, path):
        return self.transform(Image.open(path)), next(itertools.islice(twin, 2, None))[0][0]

    assert_as_stock(Photos(root, augment(), read))
