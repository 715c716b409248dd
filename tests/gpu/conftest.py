"""Skips these tests where there is no GPU, or fails them if AUTOTRAINER_REQUIRE_GPU is 1."""

import os

import pytest
import torch


@pytest.fixture(autouse=True)
def gpu():
    if torch.cuda.is_available():
        return
    if os.environ.get("AUTOTRAINER_REQUIRE_GPU") == "1":
        pytest.fail("AUTOTRAINER_REQUIRE_GPU=1, but torch sees no GPU")
    pytest.skip("no GPU")
