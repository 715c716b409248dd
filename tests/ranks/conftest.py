"""Every rank runs these tests, in step. python/test_ranks.py starts them, as you can:

autotrainer run --nproc 2 python -m pytest -x tests/ranks
"""

import pytest

import autotrainer
from autotrainer._parallel import _group

collect_ignore_glob = ["*"] if autotrainer.world_size() == 1 else []


@pytest.fixture(autouse=True)
def in_step():
    autotrainer.barrier()


@pytest.fixture
def shared_path(tmp_path):
    """Rank 0's."""
    return _group.all_gather(tmp_path)[0]
