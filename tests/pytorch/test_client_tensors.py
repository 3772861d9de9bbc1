import pytest
import shoal
import torch
from python_jobs import assert_fails


@pytest.fixture
def client():
    with shoal.Server({"ps": ["127.0.0.1:0"]}) as server, shoal.Client(server.target) as client:
        yield client


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_tensors_as_inputs_and_outputs(client, dtype):
    value = torch.arange(6).view(2, 3).to(dtype).T.requires_grad_(dtype.is_floating_point)
    variable = client.variable("v", value)
    variable.scatter_add(torch.tensor([2, 0]), value[:2])
    rows = variable.gather(torch.tensor([0, 2]), torch.empty(2, 2, dtype=dtype))
    assert rows.tolist() == [[1, 7], [2, 8]]


def test_unsupported_tensors_are_rejected(client):
    variable = client.variable("v", torch.zeros(2, dtype=torch.bfloat16))
    with assert_fails("INVALID_ARGUMENT", "NumPy has no bfloat16"):
        variable.read()
    with assert_fails("INVALID_ARGUMENT", "device meta"):
        variable.add(torch.ones(2, device="meta"))
    with assert_fails("INVALID_ARGUMENT", "not a dense"):
        variable.add(torch.ones(2).to_sparse())


@pytest.mark.parametrize("step", [1, 2])
def test_views_of_freed_storage_are_rejected(client, step):
    variable = client.variable("v", torch.zeros(2, dtype=torch.int64))
    view = torch.zeros(1 + 2 * step, dtype=torch.int64)[1::step]
    view.untyped_storage().resize_(0)
    for method in variable.add, variable.read, variable.gather:
        with assert_fails("INVALID_ARGUMENT", "storage that was freed"):
            method(view)
