"""Elastic training with Hugging Face's Trainer."""

from shoal._frameworks.accelerate_state import prevent_process_group
from shoal.transformers._trainer import ElasticTrainer

__all__ = ["ElasticTrainer"]

prevent_process_group()
