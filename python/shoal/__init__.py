"""Launch, reduce and serve for distributed training."""

import atexit
import importlib
from typing import TYPE_CHECKING

from shoal._exit import close_at_exit as _close_at_exit
from shoal._native import Driver, Group, Request, __version__
from shoal._results import Code, Error, Outcome

__all__ = [
    "Client",
    "Code",
    "Driver",
    "EmbeddingTable",
    "Error",
    "Group",
    "Initializer",
    "Optimizer",
    "Outcome",
    "Request",
    "Server",
    "Variable",
    "__version__",
]

# Names that are imported lazily, with their modules: importing NumPy takes longer than starting a
# job.
_LAZY_MODULES = {
    "Client": "_client",
    "EmbeddingTable": "_embedding_table",
    "Initializer": "_embedding_table",
    "Optimizer": "_optimizer",
    "Variable": "_client",
    "Server": "_server",
}

if TYPE_CHECKING:
    from shoal._client import Client, Variable
    from shoal._embedding_table import EmbeddingTable, Initializer
    from shoal._optimizer import Optimizer
    from shoal._server import Server
else:

    def __getattr__(name: str) -> object:
        if name in ("lightning", "transformers"):
            return importlib.import_module(f"shoal.{name}")
        if name not in _LAZY_MODULES:
            raise AttributeError(f"module 'shoal' has no attribute {name!r}")
        return getattr(importlib.import_module(f"shoal.{_LAZY_MODULES[name]}"), name)


atexit.register(_close_at_exit)
