"""Does the work that is slow on first use before a member joins, while nobody waits for it."""

import contextlib
import importlib
from collections.abc import Callable, Iterable

import torch
from torch.nn import Module
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from shoal import Code, Error


def warm_up_member(model: Module, optimizer: Optimizer, run: Callable[[], object] | None) -> None:
    """Initializes PyTorch, and calls `run` without lasting effects on `model` or the generators."""
    devices = {parameter.device for parameter in model.parameters()}
    with torch.random.fork_rng([device for device in devices if device.type == "cuda"]):
        for device in devices:
            _run_small_step(device)
        if run is not None:
            _run_without_effects(model, optimizer, run)
        elif any(map(_is_compiled, model.modules())):
            _load_compiler()


def initialize_scalers(objects: Iterable[object], device: torch.device) -> None:
    """Lets each GradScaler among `objects` step on a member that has not yet scaled a loss."""
    for scaler in objects:
        if isinstance(scaler, torch.amp.GradScaler):
            scaler.scale(torch.ones((), device=device))


def _run_small_step(device: torch.device) -> None:
    """Triggers the lazy imports and the device initialization of a training step."""
    with torch.enable_grad():
        weight = torch.ones(2, 2, device=device, requires_grad=True)
        (weight @ weight).backward(torch.ones_like(weight))
    torch.empty_like(weight, device="meta")


def _is_compiled(module: Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def _load_compiler() -> None:
    """Does the part of the first compilation that does not depend on the model's inputs."""
    # These are private to PyTorch, and a failure only postpones the work to the first step.
    with contextlib.suppress(Exception):
        importlib.import_module("torch._inductor.compile_fx")
        importlib.import_module("torch._inductor.codecache").torch_key()
        importlib.import_module("torch._inductor.cpu_vec_isa").pick_vec_isa()


def _reject_step(*_hook_arguments: object) -> None:
    raise Error(Code.FAILED_PRECONDITION, "warm_up must not call optimizer.step()")


def _run_without_effects(model: Module, optimizer: Optimizer, run: Callable[[], object]) -> None:
    buffers = {name: b.clone() for name, b in model.named_buffers() if not is_lazy(b)}
    gradients = {parameter: parameter.grad for parameter in model.parameters()}
    model.zero_grad()
    with optimizer.register_step_pre_hook(_reject_step):
        run()
    for parameter, gradient in gradients.items():
        parameter.grad = gradient
    with torch.no_grad():
        for name, value in buffers.items():
            buffer = model.get_buffer(name)
            if buffer.shape == value.shape:  # Otherwise it is a cache that the model has rebuilt.
                buffer.copy_(value)
