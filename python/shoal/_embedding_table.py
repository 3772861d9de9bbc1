"""Embedding tables: rows on the servers that are addressed by any int64 key."""

import enum
import numbers
from typing import Any, NamedTuple, Self, overload

import numpy as np
from numpy.typing import NDArray

from shoal import _native
from shoal._arrays import check_out_shape, get_rows_shape, to_contiguous, to_row_ids, to_unsigned
from shoal._optimizer import Optimizer, check_optimizer
from shoal._results import Code, Error


class Initializer(NamedTuple):
    """The distribution of a new row. Its values depend only on the seed and the key."""

    kind: int
    offset: float
    scale: float = 0.0
    seed: int = 0

    @classmethod
    def constant(cls, value: float) -> "Initializer":
        return cls(0, value)

    @classmethod
    def uniform(cls, low: float, high: float, *, seed: int = 0) -> "Initializer":
        if not low <= high:
            raise Error(Code.INVALID_ARGUMENT, f"low is {low}, which is not at most high ({high})")
        return cls(1, low, high - low, to_unsigned("seed", seed, 64))

    @classmethod
    def normal(cls, mean: float = 0.0, stddev: float = 1.0, *, seed: int = 0) -> "Initializer":
        return cls(2, mean, stddev, to_unsigned("seed", seed, 64))


def to_initializer(value: object) -> Initializer:
    if isinstance(value, Initializer):
        return value
    if isinstance(value, numbers.Real):
        return Initializer.constant(float(value))
    raise Error(
        Code.INVALID_ARGUMENT,
        f"initializer is {value!r}, expected a number, shoal.Initializer.uniform(...) or "
        "shoal.Initializer.normal(...)",
    )


class _Access(enum.IntEnum):
    """Mirrors table_access."""

    GATHER = 0
    LOOKUP = 1
    ASSIGN = 2
    SCATTER_ADD = 3
    STEP = 4


class EmbeddingTable:
    """A table whose keys are distributed over all servers. `ids` may have any shape.

    Updates are queued and applied in order. A failed update is raised by a later call.
    """

    def __init__(
        self,
        client: _native.Client,
        name: str,
        dimension: int,
        remote: _native.EmbeddingTable,
        created: bool,
        dtype: str,
    ) -> None:
        self.client = client
        self.name = name
        self.dimension = dimension
        self.dtype = dtype
        self.created = created
        """Whether the call that returned this object created the table, or found it."""
        self._remote = remote
        self._numpy_dtype = np.dtype(dtype)

    def __repr__(self) -> str:
        return f"<shoal.EmbeddingTable {self.name!r}: {self.dtype} rows of {self.dimension}>"

    def __deepcopy__(self, _memo: object) -> Self:
        """The rows are on the servers, so the copy of a model shares them."""
        return self

    def __len__(self) -> int:
        """Returns the number of keys that have a row."""
        return self._remote.count_rows()

    def __bool__(self) -> bool:
        """Is true even without rows, so that a truth test does not query the servers."""
        return True

    @overload
    def gather(self, ids: Any) -> NDArray[Any]: ...
    @overload
    def gather[Out](self, ids: Any, out: Out) -> Out: ...
    def gather(self, ids: Any, out: Any = None) -> Any:
        """Returns the rows of `ids`, as a new array or in `out`. New keys get rows."""
        return self._read(_Access.GATHER, ids, out)

    @overload
    def lookup(self, ids: Any) -> NDArray[Any]: ...
    @overload
    def lookup[Out](self, ids: Any, out: Out) -> Out: ...
    def lookup(self, ids: Any, out: Any = None) -> Any:
        """Returns the same as gather, but adds no rows."""
        return self._read(_Access.LOOKUP, ids, out)

    def assign(self, ids: Any, rows: Any) -> None:
        """Queues an update that replaces the rows of `ids`, and admits them at once."""
        self._update(_Access.ASSIGN, ids, rows, None)

    def scatter_add(self, ids: Any, rows: Any) -> None:
        """Queues an update that adds `rows` at `ids`. Rows with the same id accumulate."""
        self._update(_Access.SCATTER_ADD, ids, rows, None)

    def step(self, optimizer: Optimizer, gradient: Any, ids: Any) -> None:
        """Queues an optimizer step on the rows of `ids`. The gradients of an id are summed."""
        self._update(_Access.STEP, ids, gradient, check_optimizer(optimizer))

    def _read(self, access: _Access, ids: Any, out: Any) -> Any:
        ids = to_row_ids(ids)
        shape = (*ids.shape, self.dimension)
        if out is None:
            out = np.empty(shape, self._numpy_dtype)
        check_out_shape(out, shape)
        self._remote.access_rows(access, ids, out, ())
        return out

    def _update(self, access: _Access, ids: Any, rows: Any, optimizer: Optimizer | None) -> None:
        ids = to_row_ids(ids)
        rows = to_contiguous(rows, self._numpy_dtype)
        self._remote.access_rows(access, ids, rows, get_rows_shape(ids, rows), optimizer)
