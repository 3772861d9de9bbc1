"""Compares shoal.torch.Embedding and EmbeddingBag with PyTorch's own modules."""

import copy
import functools

import pytest
import shoal
import torch
from python.clusters import open_client
from python_jobs import BUILD_DIRECTORY, assert_fails
from pytorch.elastic_job import kill_self, wait_for_killed_task
from shoal.torch import Elastic, Embedding, EmbeddingBag, Sampler
from task_servers import TaskServer, make_cluster
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

ROW_COUNT, DIMENSION = 10, 3
ALL_IDS = torch.arange(ROW_COUNT)
INITIAL_ROWS = torch.arange(ROW_COUNT * DIMENSION).double().sin().view(ROW_COUNT, DIMENSION)
IDS = torch.tensor([[1, 2, 1], [7, 0, 2]])
SGD = shoal.Optimizer.sgd(0.1)


def create_table(client):
    table = client.embedding_table("t", DIMENSION, dtype="float64")
    table.assign(ALL_IDS, INITIAL_ROWS)
    return table


def read_rows(table):
    return torch.from_numpy(table.lookup(ALL_IDS))


@pytest.fixture
def table():
    with open_client(2) as client:
        yield create_table(client)


@pytest.mark.parametrize(
    ("name", "options", "inputs"),
    [
        ("Embedding", {}, [IDS]),
        ("Embedding", {"padding_idx": 2}, [IDS.int()]),
        ("Embedding", {}, [IDS[:0]]),
        ("EmbeddingBag", {"padding_idx": 2}, [IDS]),
        ("EmbeddingBag", {"mode": "max"}, [IDS.flatten(), torch.tensor([0, 0, 4])]),
        ("EmbeddingBag", {"mode": "sum"}, [IDS, None, IDS.double()]),
    ],
)
def test_outputs_and_steps_equal_pytorchs(table, name, options, inputs):
    module = getattr(shoal.torch, name)(table, shoal.Optimizer.adagrad(0.1), **options)
    reference = getattr(nn, name)(ROW_COUNT, DIMENSION, _weight=INITIAL_ROWS.clone(), **options)
    optimizer = torch.optim.Adagrad(reference.parameters(), 0.1, 0, 0, 0.1, 1e-7)
    if "padding_idx" in options:
        table.assign([2], torch.zeros(1, DIMENSION).double())
        reference.weight.data[2] = 0
    for _ in range(2):
        optimizer.zero_grad()
        # Two uses in one backward pass are one step.
        outputs = [each(*inputs) * each(*inputs).cos() for each in (module, reference)]
        torch.testing.assert_close(*outputs)
        sum(output.sum() for output in outputs).backward()
        optimizer.step()
    torch.testing.assert_close(read_rows(table), reference.weight.data)


def test_evaluation_leaves_the_table_unchanged(table):
    module = copy.deepcopy(Embedding(table, SGD))
    with torch.no_grad():
        module(IDS + 100)
    assert not module.eval()(IDS + 100).requires_grad
    assert len(table) == ROW_COUNT


def test_a_backward_pass_that_raises_sends_no_update(table):
    def raise_error(_gradient):
        raise MemoryError

    module = Embedding(table, SGD)
    # Autograd reaches the earlier operation last, after the rows have their gradient.
    factor = torch.ones((), requires_grad=True).clone()
    factor.register_hook(raise_error)
    with pytest.raises(MemoryError):
        (module(ALL_IDS) * factor).sum().backward()
    module(ALL_IDS).sum().backward()
    torch.testing.assert_close(read_rows(table), INITIAL_ROWS - 0.1)


def test_outputs_follow_a_conversion_of_the_model(table):
    model = nn.Sequential(Embedding(table, SGD), nn.Linear(DIMENSION, 1)).to(torch.bfloat16)
    assert model(IDS).dtype == torch.bfloat16
    model[0](ALL_IDS).sum().backward()
    torch.testing.assert_close(read_rows(table), INITIAL_ROWS - 0.1)


def test_invalid_arguments_are_refused(table):
    with assert_fails("INVALID_ARGUMENT", "expected a shoal.Optimizer"):
        Embedding(table, torch.optim.SGD(nn.Linear(1, 1).parameters()))
    with assert_fails("INVALID_ARGUMENT", "Client.embedding_table"):
        Embedding(10, SGD)
    with assert_fails("INVALID_ARGUMENT", "mode is 'min'"):
        EmbeddingBag(table, SGD, "min")
    with assert_fails("INVALID_ARGUMENT", "not torch.float32"):
        Embedding(table, SGD)(IDS.float())
    with assert_fails("INVALID_ARGUMENT", "ids is a ndarray, expected a tensor"):
        Embedding(table, SGD)(IDS.numpy())


def test_a_scaled_loss_is_unscaled_and_an_overflow_is_skipped(table):
    model = nn.Sequential(Embedding(table, SGD), nn.Linear(DIMENSION, 1).double())
    scaler = torch.amp.GradScaler("cpu")
    with Elastic(model, torch.optim.SGD(model.parameters()), scaler) as elastic:
        for factor in 1, torch.inf:
            elastic.sync()
            scaler.scale(factor * model[0](ALL_IDS).sum()).backward()
            assert elastic.commit()
    torch.testing.assert_close(read_rows(table), INITIAL_ROWS - 0.1)


DATASET = TensorDataset(torch.arange(23) % ROW_COUNT, torch.arange(23).double().cos())


def make_model(embedding):
    torch.manual_seed(0)
    model = nn.Sequential(embedding, nn.Linear(DIMENSION, 1).double(), nn.Flatten(0))
    loader = DataLoader(DATASET, batch_sampler=Sampler(DATASET, 5))
    return model, torch.optim.SGD(model.parameters(), 0.1), loader


def train_member(group, addresses):
    """Returns the number of discarded steps. Member 1 dies after a backward pass."""
    with shoal.Client(addresses) as client:
        embedding = Embedding(client.embedding_table("t", DIMENSION), SGD)
        model, optimizer, loader = make_model(embedding)
        elastic = Elastic(
            model, optimizer, group=group, warm_up=lambda: model(ALL_IDS).sum().backward()
        )
        discarded_count = 0
        for ids, targets in elastic.batches(loader):
            optimizer.zero_grad()
            with elastic.no_sync():
                nn.functional.mse_loss(model(ids), targets).backward()
            if group.member == 1 and elastic.progress.step == 2:
                client.flush()
                kill_self()
            if elastic.commit():
                optimizer.step()
            else:
                discarded_count += 1
        return discarded_count


def test_a_discarded_step_sends_no_update(job):
    cluster = make_cluster(ps=1)
    with TaskServer("shoal", cluster, bin_dir=BUILD_DIRECTORY / "bin"):
        with shoal.Client(cluster["ps"]) as client:
            create_table(client)
        members = job(3, 2).start_all(functools.partial(train_member, addresses=cluster["ps"]))
        del members[wait_for_killed_task(members)]
        assert [member.get_result() for member in members] == [1, 1]
        with shoal.Client(cluster["ps"]) as client:
            rows = read_rows(client.embedding_table("t", DIMENSION))

    model, optimizer, loader = make_model(nn.Embedding.from_pretrained(INITIAL_ROWS.clone(), False))
    for ids, targets in loader:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(ids), targets).backward()
        optimizer.step()
    torch.testing.assert_close(rows, model[0].weight.data)
