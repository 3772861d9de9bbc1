"""What the functions that PyTorch calls have in common: errors, profiling and torch.compile."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist

from shoal import Error

# Not imported from torch._dynamo, whose import takes seconds.
_eval_frame: Any = torch._C._dynamo.eval_frame

profiler: Any = torch.autograd.profiler
record_event: Any = torch._C._profiler._RecordFunctionFast


class DistError(Error, dist.DistBackendError):
    """A failed call of the torch.distributed backend."""

    __module__ = "shoal.torch"


def to_dist_error(error: Error) -> DistError:
    return DistError(error.code, error.message, error.outcome)


def disable_compilation[Function: Callable[..., Any]](function: Function) -> Function:
    """Keeps torch.compile from tracing `function` and its callees.

    Unlike torch.compiler.disable, this adds no wrapper, and so no time to a call.
    """
    skip = _eval_frame._FrameAction.SKIP
    strategy = _eval_frame._FrameExecStrategy(skip, skip)
    _eval_frame.set_code_exec_strategy(function.__code__, strategy)
    function._torchdynamo_disable = True  # type: ignore[attr-defined]
    return function
