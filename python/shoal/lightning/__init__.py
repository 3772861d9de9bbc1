"""Elastic training with Lightning."""

from shoal.lightning._strategy import ElasticStrategy

__all__ = ["ElasticStrategy"]
