"""One workload from a config, under DDP, FSDP and DeepSpeed."""

import pytest

import autotrainer
from autotrainer._parallel import _group
from configs import assert_close, distance
from configs import trained_on_ranks as trained

STRATEGIES = pytest.mark.parametrize("strategy", ["ddp", "fsdp", "deepspeed"])
KEYS = {"batch_size": 5, "gradient_accumulation_steps": 3, "max_grad_norm": 0.5}


@pytest.mark.parametrize("strategy", ["fsdp", "deepspeed"])
@pytest.mark.parametrize(
    ("changes", "keys", "tolerance"),
    [
        ("", {}, 1e-5),
        ("train_step=own_step", KEYS, 1e-5),
        ("make_optimizer=adamw", {**KEYS, "gradient_checkpointing": True}, 1e-4),
        ("", {**KEYS, "mode": "bf16"}, 2e-2),
        ("", {**KEYS, "mode": "fp16", "initial_scale": 2**20, "epochs": 6}, 2e-3),
    ],
    ids=["plain", "its own step", "adamw", "bf16", "fp16"],
)
def test_it_ends_where_ddp_does(shared_path, capsys, strategy, changes, keys, tolerance):
    expected = trained(shared_path / "ddp", changes, **keys)
    assert_close(trained(shared_path, changes, strategy=strategy, **keys), expected, tolerance)
    assert expected["validation"][-1] < 0.95 * expected["validation"][0]
    output = _group.all_gather(capsys.readouterr().out)[0]
    assert {"fsdp": "FSDP on", "deepspeed": "DeepSpeed ZeRO stage 2 on"}[strategy] in output


def test_one_rank_overflows_and_all_skip_the_step(shared_path):
    loss = "loss_fn=lambda *a: cross_entropy(*a) * (1e4 if autotrainer.rank() else 1)"
    keys = {"mode": "fp16", "loss_scale": "static", "initial_scale": 1024, "epochs": 2}
    for strategy in ("ddp", "fsdp", "deepspeed"):
        result = trained(shared_path / strategy, loss, strategy=strategy, **keys)
        assert result["validation"][0] == result["validation"][1]


@STRATEGIES
@pytest.mark.parametrize("optimizer", ["sgd", "adamw"])
def test_it_resumes_after_a_signal_to_one_rank(shared_path, monkeypatch, strategy, optimizer):
    changes = f"make_optimizer={optimizer}, train_step=signalling_step"
    changes += ", make_model=lambda: model(nn.Dropout(0.2))"
    keys = {**KEYS, "strategy": strategy, "epochs": 4}
    unbroken = trained(shared_path / "unbroken", changes, **keys)
    monkeypatch.setenv("SIGNAL_AT", "11" if autotrainer.rank() == 1 else "")
    with pytest.raises(autotrainer.Preempted):
        trained(shared_path, changes, **keys)
    monkeypatch.delenv("SIGNAL_AT")
    # Three ranks sum in an order that depends on the buckets, which a restart lays out anew.
    tolerance = 0 if autotrainer.world_size() == 2 else 1e-4
    assert_close(trained(shared_path, changes, **keys), unbroken, tolerance)


def test_each_strategy_resumes_the_others_checkpoints(shared_path):
    unbroken = trained(shared_path / "unbroken", "make_optimizer=adamw", epochs=4)
    for epochs, strategy in enumerate(["deepspeed", "fsdp", "deepspeed", "ddp"], 1):
        resumed = trained(shared_path, "make_optimizer=adamw", epochs=epochs, strategy=strategy)
    assert_close(resumed, unbroken, 1e-4)


@STRATEGIES
def test_frozen_and_empty_groups_in_a_folder_that_only_rank_0_writes(
    shared_path, monkeypatch, strategy
):
    code = """
        def partly(model):
            groups = [model[0].requires_grad_(False).parameters(), [], model[1:].parameters()]
            return torch.optim.AdamW([{"params": group} for group in groups], 0.01)
    """
    monkeypatch.setenv("AUTOTRAINER_CHECKPOINT_UNSHARED", "1")
    job = "make_optimizer=partly", code
    trained(shared_path, *job, strategy=strategy, epochs=1)
    assert not (shared_path / "run.ckpt.shards").exists()
    resumed = trained(shared_path, *job, strategy=strategy)
    assert_close(resumed, trained(shared_path / "unbroken", *job), 1e-4)


def test_find_unused_parameters(shared_path):
    code = """
        def with_a_spare():
            net = model()
            net[0].spare = nn.Parameter(torch.ones(3))
            return net
    """
    spared = trained(shared_path, "make_model=with_a_spare", code, find_unused_parameters=True)
    assert spared["weights"].pop("0.spare").tolist() == [1, 1, 1]
    assert distance(spared, trained(shared_path / "plain")) < 1e-6
    with pytest.raises(RuntimeError, match="unused"):
        trained(shared_path / "without", "make_model=with_a_spare", code)
