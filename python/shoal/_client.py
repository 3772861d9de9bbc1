"""The client of a task server: named variables, accessed as NumPy arrays or tensors."""

import os
from collections.abc import Iterable
from typing import Any, overload

import numpy as np
from numpy.typing import NDArray

from shoal import _native
from shoal._arrays import (
    check_out_shape,
    get_rows_shape,
    to_contiguous,
    to_row_ids,
    to_shape,
    to_unsigned,
)
from shoal._embedding_table import EmbeddingTable, Initializer, to_initializer
from shoal._operation import pack_array, pack_attribute, resolve_dtype, unpack_array
from shoal._optimizer import Optimizer, check_optimizer
from shoal._results import Code, Error


class Client(_native.Client):
    """A connection to Shoal's or TensorFlow's servers. close() flushes updates.

    `target` is one "host:port" or a list of them, and by default all ps tasks of TF_CONFIG.
    """

    def variable(
        self,
        name: str,
        initial: Any = None,
        *,
        shape: int | Iterable[int] | None = None,
        dtype: Any = None,
    ) -> "Variable":
        """Returns the variable `name`, creating it if it does not exist.

        It starts as `initial`, or else as zeros of `shape` and `dtype` (float32 by default), which
        may be of any size. An existing variable must have the same dtype and shape.
        """
        dims = None if shape is None else to_shape(shape)
        if initial is None:
            if dims is None:
                raise Error(Code.INVALID_ARGUMENT, "a variable requires initial or shape")
            dtype_name, dtype_number = resolve_dtype("float32" if dtype is None else dtype)
            if dtype_name == "string":
                raise Error(Code.INVALID_ARGUMENT, "a variable in Python cannot hold strings")
            return Variable(
                name, dims, dtype_name, *self._get_variable(name, None, dims, dtype_number)
            )

        expected_dtype = None if dtype is None else resolve_dtype(dtype)[0]
        is_numpy_dtype = expected_dtype not in (None, "bfloat16", "string")
        value = to_contiguous(initial, np.dtype(expected_dtype) if is_numpy_dtype else None)
        dtype_name = str(value.dtype).removeprefix("torch.")
        actual_dims = tuple(value.shape)
        if expected_dtype not in (None, dtype_name) or dims not in (None, actual_dims):
            raise Error(
                Code.INVALID_ARGUMENT,
                f"initial is {dtype_name} of shape {actual_dims}, but dtype is {expected_dtype} "
                f"and shape is {dims}",
            )
        return Variable(
            name, actual_dims, dtype_name, *self._get_variable(name, value, actual_dims)
        )

    def embedding_table(
        self,
        name: str,
        dimension: int,
        *,
        dtype: Any = None,
        initializer: Initializer | float = 0.0,
        admit_after: int | None = None,
        expire_after: int | None = None,
    ) -> EmbeddingTable:
        """Returns the embedding table `name`, creating it if it does not exist.

        Rows have `dimension` elements of float32 (the default) or float64. With `admit_after`, a
        key gets a row only once it has occurred that often in updates. With `expire_after`, it is
        forgotten once that many updates of the table have not included it. An existing table must
        have `dimension`, and any other option that is given.
        """
        dimension = to_unsigned("dimension", dimension, 32, minimum=1)
        found = self._get_table(
            name,
            dimension,
            0 if dtype is None else resolve_dtype(dtype)[1],
            to_initializer(initializer),
            0 if admit_after is None else to_unsigned("admit_after", admit_after, 32, minimum=1),
            0 if expire_after is None else to_unsigned("expire_after", expire_after, 32, minimum=1),
        )
        return EmbeddingTable(self, name, dimension, *found)

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Saves all variables and tables of the servers, with their optimizer state.

        The servers write `directory`, in TensorFlow's format, while training continues. The
        checkpoint replaces the previous one there atomically.
        """
        self._save(directory)

    def restore(self, directory: str | os.PathLike[str]) -> None:
        """Creates or replaces the variables and tables in a checkpoint, and ends DATA_LOSS.

        Any number of servers may have saved it. Raises NOT_FOUND if there is none.
        """
        self._restore(directory)

    def run(self, op: str, /, *inputs: Any, **attributes: Any) -> list[NDArray[Any]]:
        """Runs an op of tf.raw_ops after all queued updates, and returns its outputs.

        A Variable in `inputs` is passed as its resource handle.
        """
        outputs = self._run(
            op,
            tuple(
                item._remote if isinstance(item, Variable) else pack_array(item) for item in inputs
            ),
            tuple(pack_attribute(name, value) for name, value in attributes.items()),
        )
        return [unpack_array(*output) for output in outputs]


class Variable:
    """A variable on a server, or split by rows over all of them.

    Updates are queued and applied in order. A failed update is raised by a later call.
    """

    def __init__(
        self,
        name: str,
        shape: tuple[int, ...],
        dtype: str,
        remote: _native.Variable,
        created: bool,
        shard_count: int,
    ):
        self.created = created
        """Whether the call that returned this object created the variable, or found it."""
        self.shard_count = shard_count
        """The number of servers that hold its rows."""
        self.name = name
        self.shape = shape
        self.dtype = dtype
        self._remote = remote
        self._numpy_dtype = None if dtype == "bfloat16" else np.dtype(dtype)

    def __repr__(self) -> str:
        return f"<shoal.Variable {self.name!r}: {self.dtype} {self.shape}>"

    @overload
    def read(self) -> NDArray[Any]: ...
    @overload
    def read[Out](self, out: Out) -> Out: ...
    def read(self, out: Any = None) -> Any:
        """Returns a snapshot of the value, as a new array or in `out`."""
        return self._fetch(None, self.shape, out)

    @overload
    def gather(self, ids: Any) -> NDArray[Any]: ...
    @overload
    def gather[Out](self, ids: Any, out: Out) -> Out: ...
    def gather(self, ids: Any, out: Any = None) -> Any:
        """Returns the rows at `ids` (of any shape), as a new array or in `out`."""
        ids = to_row_ids(ids)
        return self._fetch(ids, ids.shape + self.shape[1:], out)

    def assign(self, value: Any) -> None:
        """Queues an update that replaces the value."""
        value = to_contiguous(value, self._numpy_dtype)
        self._remote.update(None, value, value.shape, True)

    def add(self, delta: Any) -> None:
        """Queues an update that adds `delta` elementwise."""
        delta = to_contiguous(delta, self._numpy_dtype)
        self._remote.update(None, delta, delta.shape)

    def scatter_add(self, ids: Any, rows: Any) -> None:
        """Queues an update that adds `rows` at `ids`. Rows with the same id accumulate."""
        self._update_rows(ids, rows, None)

    def step(self, optimizer: Optimizer, gradient: Any, ids: Any = None) -> None:
        """Queues an optimizer step on the whole variable, or on the rows at `ids`."""
        check_optimizer(optimizer)
        if ids is not None:
            self._update_rows(ids, gradient, optimizer)
        else:
            gradient = to_contiguous(gradient, self._numpy_dtype)
            self._remote.update(None, gradient, gradient.shape, False, optimizer)

    def _update_rows(self, ids: Any, rows: Any, optimizer: Optimizer | None) -> None:
        ids = to_row_ids(ids)
        rows = to_contiguous(rows, self._numpy_dtype)
        self._remote.update(ids, rows, get_rows_shape(ids, rows), False, optimizer)

    def _fetch(self, ids: NDArray[np.int64] | None, shape: tuple[int, ...], out: Any) -> Any:
        if out is not None:
            check_out_shape(out, shape)
            self._remote.fetch(ids, out)
            return out
        if self._numpy_dtype is None:
            raise Error(Code.INVALID_ARGUMENT, f"NumPy has no {self.dtype}: pass a tensor as out")
        return np.ndarray(shape, self._numpy_dtype, self._remote.fetch(ids, None))
