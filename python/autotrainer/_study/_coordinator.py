"""Connects the core's SearchCoordinator to the store of torch's process group."""

import itertools
import sys
from typing import Any

from autotrainer import _core

_search_numbers = itertools.count()


class Coordinator(_core.SearchCoordinator):
    """Lets the ranks of one search take turns and stop together. A single rank has no `store`."""

    def __init__(self, peers: _core.Peers, stops_on_signal: bool = False) -> None:
        self.store: Any = None
        if peers.size > 1:
            from autotrainer._base._compat import default_store  # An estimator needs no torch.

            prefix = f"autotrainer/search/{next(_search_numbers)}"
            self.store = sys.modules["torch.distributed"].PrefixStore(prefix, default_store())
        super().__init__(peers, self.store and self.store.add, stops_on_signal)
