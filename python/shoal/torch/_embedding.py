"""Modules whose rows are in an embedding table on the parameter servers.

A forward pass fetches the distinct rows of its ids into a leaf tensor. The gradients of those
tensors are collected, and sent as one optimizer step: when the backward pass ends or, in a model
that an Elastic trains, when the step is committed.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Self

import torch
from torch import Tensor
from torch._compile import _disable_dynamo  # Unlike torch.compiler.disable, it imports lazily.
from torch.nn import Module, functional

from shoal._embedding_table import EmbeddingTable
from shoal._optimizer import Optimizer, check_optimizer
from shoal._results import Code, Error


class _Gradients(list[tuple[Tensor, Tensor]]):
    """Pairs of ids and their gradients. Unlike a list, it can be weakly referenced."""


class _TableModule(Module):
    def __init__(
        self, table: EmbeddingTable, optimizer: Optimizer, padding_idx: int | None
    ) -> None:
        super().__init__()
        if not isinstance(table, EmbeddingTable):
            raise Error(
                Code.INVALID_ARGUMENT,
                f"table is a {type(table).__name__}, expected the result of Client.embedding_table",
            )
        self.table = table
        self.optimizer = check_optimizer(optimizer)
        """May be replaced between steps, to change the learning rate."""
        self.padding_idx = padding_idx
        self.embedding_dim = table.dimension
        self._dtype: torch.dtype = getattr(torch, table.dtype)  # Of the outputs.
        self._gradients = _Gradients()  # Of the backward passes that have ended.
        self._running_passes = weakref.WeakValueDictionary[int, _Gradients]()
        self._is_deferred = False

    def extra_repr(self) -> str:
        return f"{self.table.name!r}, {self.table.dimension}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Makes the outputs follow a conversion of the model, such as half() or to(dtype)."""
        self._dtype = fn(torch.empty(0, dtype=self._dtype, device="cpu")).dtype
        return self

    @_disable_dynamo
    def _fetch_rows(self, ids: Tensor) -> tuple[Tensor, Tensor]:
        """Returns the index of each id in the rows, and those rows.

        With `padding_idx`, the last row is the padding's, and is zero.
        """
        if not isinstance(ids, Tensor):
            raise Error(Code.INVALID_ARGUMENT, f"ids is a {type(ids).__name__}, expected a tensor")
        if ids.dtype not in (torch.int32, torch.int64):
            raise Error(Code.INVALID_ARGUMENT, f"ids must be int32 or int64, not {ids.dtype}")
        keys, indices = torch.unique(ids, return_inverse=True)
        if self.padding_idx is not None:
            is_key = keys != self.padding_idx
            keys = keys[is_key]
            indices = torch.where(is_key[indices], is_key.cumsum(0)[indices] - 1, len(keys))
        keys = keys.cpu()

        row_count = len(keys) + (self.padding_idx is not None)
        dtype = getattr(torch, self.table.dtype)
        rows = torch.empty(row_count, self.table.dimension, dtype=dtype, device="cpu")
        rows[len(keys) :] = 0
        is_trained = self.training and torch.is_grad_enabled()
        (self.table.gather if is_trained else self.table.lookup)(keys, rows[: len(keys)])
        rows = rows.to(ids.device)
        if is_trained:
            rows.requires_grad_().register_post_accumulate_grad_hook(
                lambda leaf: self._collect_gradient(keys, leaf)
            )
        return indices, rows.to(self._dtype)

    def _collect_gradient(self, keys: Tensor, rows: Tensor) -> None:
        assert rows.grad is not None
        pass_id = torch._C._current_graph_task_id()
        gradients = self._running_passes.get(pass_id)
        if gradients is None:
            # Only the callback keeps them alive, so those of a pass that raises are dropped.
            gradients = self._running_passes[pass_id] = _Gradients()
            torch.autograd.Variable._execution_engine.queue_callback(
                lambda: self._end_backward_pass(gradients)
            )
        gradients.append((keys, rows.grad.detach()[: len(keys)]))
        rows.grad = None

    def _end_backward_pass(self, gradients: _Gradients) -> None:
        self._gradients += gradients
        if not self._is_deferred:
            self._send_gradients()

    def _send_gradients(self, weight: float = 1.0) -> None:
        gradients, self._gradients = self._gradients, _Gradients()
        if gradients:
            keys, rows = (torch.cat(tensors) for tensors in zip(*gradients, strict=True))
            self.table.step(self.optimizer, rows.mul_(weight).cpu(), ids=keys)


class Embedding(_TableModule):
    """Like torch.nn.Embedding, for any int64 ids. The servers apply `optimizer` to `table`.

    It has no parameters and no state_dict. In evaluation mode it leaves the table unchanged.
    """

    def __init__(
        self, table: EmbeddingTable, optimizer: Optimizer, *, padding_idx: int | None = None
    ) -> None:
        super().__init__(table, optimizer, padding_idx)

    def forward(self, input: Tensor) -> Tensor:
        return functional.embedding(*self._fetch_rows(input))


class EmbeddingBag(_TableModule):
    """Like torch.nn.EmbeddingBag, with the rows and updates of Embedding."""

    def __init__(
        self,
        table: EmbeddingTable,
        optimizer: Optimizer,
        mode: str = "mean",
        *,
        include_last_offset: bool = False,
        padding_idx: int | None = None,
    ) -> None:
        super().__init__(table, optimizer, padding_idx)
        if mode not in ("sum", "mean", "max"):
            raise Error(Code.INVALID_ARGUMENT, f"mode is {mode!r}, expected sum, mean or max")
        self.mode = mode
        self.include_last_offset = include_last_offset

    def forward(
        self, input: Tensor, offsets: Tensor | None = None, per_sample_weights: Tensor | None = None
    ) -> Tensor:
        indices, rows = self._fetch_rows(input)
        return functional.embedding_bag(
            indices,
            rows,
            offsets,
            mode=self.mode,
            per_sample_weights=per_sample_weights,
            include_last_offset=self.include_last_offset,
            padding_idx=None if self.padding_idx is None else len(rows) - 1,
        )


class TableGradients:
    """Holds back the updates of a model's tables until a step is committed.

    A GradScaler among `others` is taken to have scaled the loss.
    """

    def __init__(self, model: Module, others: Iterable[object]) -> None:
        self._modules = [module for module in model.modules() if isinstance(module, _TableModule)]
        self._parameters = list(model.parameters())
        self._scaler = next((o for o in others if isinstance(o, torch.amp.GradScaler)), None)
        for module in self._modules:
            module._is_deferred = True

    def discard(self) -> None:
        for module in self._modules:
            module._gradients.clear()

    def send(self, weight: float) -> None:
        """Sends the gradients times `weight`, and waits until every member can read the result."""
        if self._modules and self._scaler is not None and self._scaler.is_enabled():
            weight = weight / self._scaler.get_scale() if self._are_finite() else 0
        if weight == 0:
            self.discard()
            return
        for module in self._modules:
            module._send_gradients(weight)
        for client in {module.table.client for module in self._modules}:
            client.flush()

    def _are_finite(self) -> bool:
        gradients = [rows for module in self._modules for _, rows in module._gradients]
        gradients += [p.grad for p in self._parameters if p.grad is not None]
        return all(gradient.isfinite().all() for gradient in gradients)

    def detach(self) -> None:
        self.discard()
        for module in self._modules:
            module._is_deferred = False
