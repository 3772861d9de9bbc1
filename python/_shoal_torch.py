"""Registers the backend "shoal" with torch.distributed, and adapts Accelerate to an elastic job.

PyTorch loads this entry point in every program that imports torch, and an error here fails that
import. The module is therefore outside the shoal package, and imports none of it until a program
needs it.
"""

import os
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any


def register() -> None:
    import torch.distributed as dist

    if dist.is_available():
        dist.Backend.register_backend(
            "shoal", _create_backend, extended_api=True, devices=["cpu", "cuda"]
        )
        if os.environ.get("SHOAL_ELASTIC") == "1":
            sys.meta_path.insert(0, _AccelerateFinder())


def _create_backend(options: Any, _backend_options: object) -> Any:
    from shoal.torch._rendezvous import create_backend

    return create_backend(options)


class _AccelerateFinder:
    """An import hook: a program may create TrainingArguments before it imports any of Shoal."""

    def find_spec(
        self, name: str, path: Sequence[str] | None, _target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name == "accelerate.state" else None
        if spec is None or not isinstance(spec.loader, SourceFileLoader):
            return None
        spec.loader = _AccelerateLoader(name, spec.loader.path)
        return spec


class _AccelerateLoader(SourceFileLoader):
    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        # If that module is importing Accelerate, so is shoal.transformers, which makes the call.
        if "shoal._frameworks.accelerate_state" not in sys.modules:
            from shoal._frameworks.accelerate_state import prevent_process_group

            prevent_process_group()
