"""Allreduce of sparse COO tensors, which is how DDP passes the gradients of sparse embeddings."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from shoal import Code, Error, Group

if TYPE_CHECKING:
    from shoal._native import Op


def plan_sparse_allreduce(
    group: Group, tensor: Tensor, op: "Op", out: Tensor
) -> list[Callable[[], object]]:
    """Returns the steps that allgather the entries and sum them in rank order, into `out`.

    The results of all members are bit-identical.
    """
    if op not in ("sum", "avg"):
        raise Error(
            Code.INVALID_ARGUMENT, f"op is {op}, but sparse tensors support only sum and avg"
        )
    own = tensor.detach().coalesce()
    metadata = torch.tensor([len(own.values()), own.sparse_dim(), *own.shape], device="cpu")
    table = metadata.new_empty(group.size, len(metadata))
    own_indices, own_values = own.indices().T.contiguous(), own.values().contiguous()
    indices, values = own_indices.new_empty(0), own_values.new_empty(0)
    index_counts: list[int] = []
    value_counts: list[int] = []

    def resize_outputs() -> None:
        if not value_counts:
            entry_counts = _get_entry_counts(table)
            index_counts[:] = _resize_output(indices, own_indices, entry_counts)
            value_counts[:] = _resize_output(values, own_values, entry_counts)

    def sum_entries() -> None:
        total = torch.sparse_coo_tensor(
            indices.T, values, own.shape, check_invariants=False
        ).coalesce()
        with torch.no_grad():
            out.copy_(total / group.size if op == "avg" else total)

    return [
        partial(group.allgather, metadata, table),
        resize_outputs,
        resize_outputs,  # A signal handler that interrupts the previous step continues here.
        partial(group.allgather, own_indices, indices, index_counts),
        partial(group.allgather, own_values, values, value_counts),
        sum_entries,
    ]


def _get_entry_counts(table: Tensor) -> list[int]:
    """Checks the members' metadata, whose rows are (entry count, sparse dimensions, *shape)."""
    if not (table[:, 1:] == table[0, 1:]).all():
        raise Error(
            Code.INVALID_ARGUMENT,
            f"the members' sparse tensors differ: by rank, the shapes are {table[:, 2:].tolist()} "
            f"and the sparse dimensions {table[:, 1].tolist()}",
        )
    return table[:, 0].tolist()


def _resize_output(output: Tensor, rows: Tensor, row_counts: list[int]) -> list[int]:
    """Resizes `output` for an allgather of `rows`, and returns each member's element count."""
    row_shape = rows.shape[1:]
    output.resize_(sum(row_counts), *row_shape)
    return [count * row_shape.numel() for count in row_counts]
