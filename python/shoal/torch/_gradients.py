"""Sums the members' weighted gradients, in buckets that are reduced during the backward pass.

The bucket layout and order depend only on the parameters, so a joining member's buckets match the
others' from its first step. DistributedDataParallel is not used because it rebuilds its buckets
from the gradient order that it observes.
"""

import functools
from collections.abc import Iterator, Sequence

import torch
from torch import Tensor
from torch.nn import Parameter

from shoal import Code, Error
from shoal.torch._step_collectives import StepCollectives

# The first bucket is small so that communication starts early. The others are large to keep the
# number of calls low.
_FIRST_BUCKET_BYTES = 1 << 20
_BUCKET_BYTES = 16 << 20

# Fused optimizers use their vectorized kernels only for gradients with this alignment.
_ALIGNMENT_BYTES = 16


class _Bucket:
    """A flat tensor of the gradients of `parameters` (of one dtype), then one flag per parameter.

    A flag is 1 if the parameter has a gradient, so after the allreduce it is nonzero if it had one
    on any member.
    """

    def __init__(self, parameters: list[Parameter]) -> None:
        self.parameters = parameters
        counts = [(p.nbytes + -p.nbytes % _ALIGNMENT_BYTES) // p.itemsize for p in parameters]
        self.flat = parameters[0].new_zeros(sum(counts) + len(parameters))
        *parts, self._used_flags = self.flat.split([*counts, len(parameters)])
        # Each view has the strides of its parameter, as optimizers expect. `.data` gives it a
        # separate version counter.
        self._views = [
            part.as_strided(
                parameter.shape, torch.empty_like(parameter, device="meta").stride()
            ).data
            for part, parameter in zip(parts, parameters, strict=True)
        ]
        self._has_unused = False
        self.pending_count = len(parameters)

    @torch.no_grad()
    def fill(self, weight: float) -> None:
        self._used_flags.fill_(1)
        self._has_unused = False
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            gradient = parameter.grad
            if gradient is None or weight == 0:
                view.zero_()
                self._used_flags[index] = 0
                self._has_unused = True
            elif gradient.is_sparse:
                view.zero_().add_(gradient, alpha=weight)
            else:
                torch.mul(gradient, weight, out=view)

    def assign_gradients(self) -> None:
        """Sets each `grad` to its view, or to None if no member used the parameter."""
        used_flags = self._used_flags.tolist() if self._has_unused else None
        for index, (parameter, view) in enumerate(zip(self.parameters, self._views, strict=True)):
            parameter.grad = view if used_flags is None or used_flags[index] else None


def _split_into_buckets(parameters: Sequence[Parameter]) -> Iterator[list[Parameter]]:
    """Groups `parameters` in reverse order, which approximates that of the backward pass."""
    open_buckets: dict[torch.dtype, list[Parameter]] = {}
    filled_bytes: dict[torch.dtype, int] = {}
    limit_bytes = _FIRST_BUCKET_BYTES
    for parameter in reversed(parameters):
        dtype = parameter.dtype
        open_buckets.setdefault(dtype, []).append(parameter)
        filled_bytes[dtype] = filled_bytes.get(dtype, 0) + parameter.nbytes
        if filled_bytes[dtype] >= limit_bytes:
            yield open_buckets.pop(dtype)
            filled_bytes[dtype] = 0
            limit_bytes = _BUCKET_BYTES
    yield from open_buckets.values()


class _GradientVersion:
    """Detects whether a parameter's gradient has been modified or replaced."""

    __slots__ = ("_gradient", "_parameter", "_version")

    def __init__(self, parameter: Tensor) -> None:
        self._parameter = parameter
        self._gradient = gradient = parameter.grad
        self._version = 0 if gradient is None else gradient._version

    def is_unchanged(self) -> bool:
        gradient = self._parameter.grad
        return gradient is self._gradient and (
            gradient is None or gradient._version == self._version
        )


class Gradients:
    """Reduces the gradients of `parameters`, each multiplied by this member's `weight`.

    While `overlaps_backward` is set, a bucket's allreduce starts as soon as its gradients and those
    of all earlier buckets are ready, unless `has_idle_member`. An idle member runs no backward
    pass, so it would make the program's collectives before its buckets' calls, and others after.
    """

    def __init__(self, collectives: StepCollectives, parameters: Sequence[Parameter]) -> None:
        self.weight = 1.0
        self.overlaps_backward = False
        self.has_idle_member = False
        if devices := {parameter.device for parameter in parameters} - {collectives.device}:
            raise Error(
                Code.FAILED_PRECONDITION,
                f"the model has moved from {collectives.device} to {devices.pop()}: move it to its "
                "device before creating Elastic",
            )
        self._collectives = collectives
        self._buckets = [
            _Bucket(bucket_parameters) for bucket_parameters in _split_into_buckets(parameters)
        ]
        self._sent_count = 0  # The buckets whose allreduce has started.
        # Keyed by the id() of each parameter whose gradient is ready.
        self._versions: dict[int, _GradientVersion] = {}
        self._hooks = [
            parameter.register_post_accumulate_grad_hook(
                functools.partial(self._on_gradient_ready, index)
            )
            for index, bucket in enumerate(self._buckets)
            for parameter in bucket.parameters
        ]

    def detach(self) -> None:
        for hook in self._hooks:
            hook.remove()

    @property
    def has_ready_gradients(self) -> bool:
        return bool(self._versions)

    def _on_gradient_ready(self, index: int, parameter: Tensor) -> None:
        if not self.overlaps_backward:
            return
        if index < self._sent_count:
            raise Error(
                Code.FAILED_PRECONDITION,
                "a gradient changed after it was sent: run all but the last backward pass of "
                "a step inside `with elastic.no_sync():`",
            )
        self._buckets[index].pending_count -= id(parameter) not in self._versions
        self._versions[id(parameter)] = _GradientVersion(parameter)
        if self.has_idle_member or not self._collectives.can_overlap:
            return
        # The last bucket has no computation to overlap with, so `reduce` sends it.
        for bucket in self._buckets[self._sent_count : -1]:
            if bucket.pending_count > 0:
                break
            bucket.fill(self.weight)
            self._collectives.start_allreduce(bucket.flat)
            self._sent_count += 1
            # fill() modified any gradient that is still a bucket view from the previous step.
            self._versions |= {id(other): _GradientVersion(other) for other in bucket.parameters}

    def reduce(self) -> None:
        """Sends the remaining buckets. All are reduced once the collectives have finished."""
        if not all(version.is_unchanged() for version in self._versions.values()):
            raise Error(
                Code.FAILED_PRECONDITION,
                "a gradient was changed between backward and commit, when it may have been sent "
                "already: clip or scale gradients after commit, where they are the group's mean",
            )
        self._versions.clear()
        self._collectives.begin_commit()
        for bucket in self._buckets[self._sent_count :]:
            bucket.fill(self.weight)
            self._collectives.allreduce(bucket.flat)
        self._sent_count = 0
        for bucket in self._buckets:
            bucket.pending_count = len(bucket.parameters)

    def assign_gradients(self) -> None:
        for bucket in self._buckets:
            bucket.assign_gradients()

    def discard(self) -> None:
        """Drops the gradients of a step that has failed."""
        for bucket in self._buckets:
            for parameter in bucket.parameters:
                parameter.grad = None
        if self._collectives.may_write_after_failure:
            # One at a time, so that a new bucket can take the memory of an old one.
            for index, bucket in enumerate(self._buckets):
                self._buckets[index] = _Bucket(bucket.parameters)
