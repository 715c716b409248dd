"""All ranks end a search with the same choice."""

import itertools
import signal

import pytest
import torch
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

import autotrainer
from autotrainer import _core
from autotrainer._base._log import make_log
from autotrainer._base._native import native
from autotrainer._data._batch_source import BatchSource
from autotrainer._parallel._group import all_gather
from autotrainer._speed._batch_size import with_grown_batch
from courses import blobs, mlp
from support import conv_net, image_loader, images, plain_step, trial_with

RANK, WORLD = autotrainer.rank(), autotrainer.world_size()

pytestmark = pytest.mark.usefixtures("no_compiler")


def is_same_everywhere(value):
    return len(set(all_gather(value))) == 1


def weights_of(model):
    return repr(autotrainer.state_dict(model)["0.weight"].tolist())


@pytest.mark.parametrize("fsdp", [False, True], ids=["ddp", "fsdp"])
def test_the_ranks_share_one_report_and_then_train_as_without_it(fsdp, monkeypatch):
    def trained(**options):
        model = conv_net()
        optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
        loader = DataLoader(TensorDataset(*images(48)), 4, shuffle=True)
        model, loader, _ = autotrainer.prepare(
            model, loader, optimizer, fsdp=fsdp, amp=False, **options
        )
        for x, y in loader:
            plain_step(model, optimizer, x, y)
        return autotrainer.state_dict(model)

    plain, backend = trained(), native.current_backend()
    torch.testing.assert_close(trained(autotune=6), plain, rtol=0, atol=1e-4)
    assert is_same_everywhere(autotrainer.last_report().to_json())
    native.apply_backend(backend)
    monkeypatch.setenv("AUTOTRAINER_WITHOUT", "all")  # Noisy timings would not be cached.
    for is_cached in (False, True):  # Only rank 0's cache has it.
        trained(autotune=1)
        assert autotrainer.last_report().cached == is_cached


def test_a_technique_that_python_registers_is_tried_on_every_rank():
    autotune, uses = autotrainer.autotune, _core.uses_of("fused_adagrad")
    tuned = autotune(conv_net(), images(4), optimizer=torch.optim.Adagrad, budget=30)
    assert "fused_adagrad" in trial_with(tuned.report, "fused adagrad").config
    assert _core.uses_of("fused_adagrad") > uses
    torch.manual_seed(RANK)
    tuned.step(images(4))
    assert is_same_everywhere(weights_of(tuned.model))


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adagrad])
def test_a_fused_update_of_shards_equals_the_plain_one(kind, monkeypatch):
    def trained(only):
        monkeypatch.setenv("AUTOTRAINER_ONLY", only)
        model = conv_net()
        model, optimizer = autotrainer.prepare(model, kind(model.parameters(), 0.1), fsdp=True)
        plain_step(model, optimizer, *images(4))
        return autotrainer.state_dict(model)

    key = "fused_optimizer" if kind is torch.optim.SGD else "fused_adagrad"
    uses = _core.uses_of(key)
    torch.testing.assert_close(trained(key), trained(""))
    assert _core.uses_of(key) == uses + 1


def test_a_candidate_that_fails_on_one_rank_wins_on_none():
    def fail(_, inputs):
        if RANK == 1 and torch.overrides.has_torch_function(inputs):  # So under channels_last.
            torch.empty(2**58)

    model = conv_net()
    model[0].register_forward_pre_hook(fail)
    tuned = autotrainer.autotune(model, images(4), budget=30)
    trial = trial_with(tuned.report, "channels_last")
    assert (trial.status, trial.reason[:7]) == ("out of memory", "rank 1:")
    torch.manual_seed(RANK)
    tuned.step(images(4))
    assert is_same_everywhere(weights_of(tuned.model))
    assert weights_of(tuned.model) != weights_of(conv_net())


def test_a_step_that_one_rank_cannot_run_fails_on_all():
    x, y = images(4)
    with pytest.raises(RuntimeError, match=r"rank 1: .*channels"):
        autotrainer.autotune(conv_net(), (x[:, :2] if RANK == 1 else x, y), budget=5)


def test_ctrl_c_on_one_rank_ends_the_search_on_all():
    def interrupt(*_):
        if next(calls) == 5 and RANK == 1:
            signal.raise_signal(signal.SIGINT)

    model, calls = conv_net(), itertools.count(1)  # A list would be put back after each trial.
    model.register_forward_pre_hook(interrupt)
    assert autotrainer.autotune(model, images(4), budget=60).report.interrupted


def grown(room):
    def fill_memory(_, inputs):
        torch.empty(2**58 if len(inputs[0]) > room else 1)

    model = conv_net()
    model.register_forward_pre_hook(fill_memory)
    return with_grown_batch(model, BatchSource(image_loader(600)), None, 4096, make_log())


def test_auto_bs_takes_the_size_that_fits_every_rank():
    assert grown(50 if RANK == 1 else 100).batch_size == 40
    assert grown(10_000).batch_size == 600 // WORLD
    with pytest.raises(RuntimeError, match="even with a batch of 1"):
        grown(0 if RANK == 1 else 100)


def test_a_stream_that_was_measured_on_loses_no_batch():
    class Stream(IterableDataset):
        def __iter__(self):
            return zip(*data, strict=True)

    data = images(24)
    model, loader = autotrainer.prepare(conv_net(), DataLoader(Stream(), 4), amp=False, autotune=2)
    alone = autotrainer.evaluate(conv_net(), DataLoader(Stream(), 4))
    for _ in range(2):
        assert autotrainer.evaluate(model, loader) == pytest.approx(alone)
        assert torch.cat([y for _, y in loader]).equal(
            data[1].view(-1, WORLD, 4)[:, RANK].flatten()
        )


def test_a_search_is_shared_and_ends_alike_on_every_rank():
    torch.manual_seed(autotrainer.rank())
    for search in (autotrainer.tune, autotrainer.fit):
        model, params, study = search(mlp(), *blobs(), trials=8)
        points = [str(trial.params) for trial in study.trials]
        assert len(set(points)) == len(points) == 8
        assert len(set(all_gather(str((params, model[0].weight.tolist()))))) == 1


def test_train_gives_every_rank_the_same_model():
    torch.manual_seed(autotrainer.rank())
    train, val = blobs(640)
    model = autotrainer.train(mlp(), train)
    (accuracy,) = set(all_gather(autotrainer.evaluate(model, val, "accuracy")))
    assert accuracy > 0.85


def test_fit_takes_a_model_and_loaders_that_were_written_for_ddp(shared_path):
    model = mlp().insert(1, torch.nn.SyncBatchNorm(16))
    model[0].unused = torch.nn.Parameter(torch.ones(1))
    sets = [loader.dataset for loader in blobs()]
    parts = (autotrainer.world_size(), autotrainer.rank())
    samplers = [torch.utils.data.DistributedSampler(data, *parts) for data in sets]
    split = [
        torch.utils.data.DataLoader(d, 12, sampler=s) for d, s in zip(sets, samplers, strict=True)
    ]
    best, _, study = autotrainer.tune(model, *split, trials=3)
    assert type(best[1]) is torch.nn.SyncBatchNorm
    assert autotrainer.evaluate(best, blobs()[1]) == pytest.approx(study.best_value)
    del model[1]  # It synchronizes only on GPUs.
    for epochs in (1, 2):
        options = {"metric": lambda *_: torch.rand(()).item(), "checkpoint": shared_path / "run"}
        best = autotrainer.fit(model, *split, trials=2, epochs=4 * epochs, patience=1, **options)[0]
    assert len(set(all_gather(str(best[0].weight.tolist())))) == 1


def test_the_range_test_of_a_prepared_model_gives_one_rate():
    torch.manual_seed(autotrainer.rank())
    model, loader = autotrainer.prepare(mlp(), blobs()[0])
    assert len(set(all_gather(autotrainer.find_lr(model, loader, None, max_lr=1e4)))) == 1
