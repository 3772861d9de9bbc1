"""Data-parallel training with PyTorch that continues when members are lost or join."""

from shoal.torch._boundary import DistError
from shoal.torch._data.step import Batch
from shoal.torch._elastic import Elastic
from shoal.torch._embedding import Embedding, EmbeddingBag
from shoal.torch._progress import Progress
from shoal.torch._sampler import Sampler

__all__ = ["Batch", "DistError", "Elastic", "Embedding", "EmbeddingBag", "Progress", "Sampler"]
