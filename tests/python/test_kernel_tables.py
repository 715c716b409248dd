"""Every kernel equals stock on torch's own tables of test inputs, and serves many of them."""

import json

from autotrainer._base._native import native
from support import ROOT, python


def test_every_kernel_equals_stock_on_opinfo_and_moduleinfo():
    results = json.loads(python(ROOT / "tests/operator_tables.py", check=True).stdout)
    assert results.keys() == native.replaced_operators().keys() >= {"small_conv", "fast_dropout"}
    for key, result in results.items():
        assert result["differences"] == []
        if "dropout" not in key or native.bernoulli_matches_torch():
            assert sum(result["served"].values()) >= 10, key
    convolutions = results["small_conv"]
    assert convolutions["raised"]["OpInfo errors"] == convolutions["run"]["OpInfo errors"] > 0
