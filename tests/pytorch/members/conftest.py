import pytest
import torch.distributed as dist


@pytest.fixture
def rank():
    return dist.get_rank()
