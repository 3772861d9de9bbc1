"""A small recommender: predicts whether a user likes an item.

pip install torch
shoal run -n 2:2 --serve ps=2 -- python examples/torch_embedding.py

Users and items have 64-bit ids, whose rows are in embedding tables on the parameter servers. The
workers average the dense layer among themselves. Training continues if a worker or a server dies.
"""

import shoal
import shoal.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

USER_COUNT, ITEM_COUNT, DIMENSION, SAMPLE_COUNT, TEST_COUNT = 600, 300, 8, 60_000, 5_000

# Synthetic clicks: a user likes an item if their hidden vectors point the same way.
torch.manual_seed(0)
user_ids, item_ids = torch.randint(2**62, (USER_COUNT,)), torch.randint(2**62, (ITEM_COUNT,))
users, items = (
    torch.randint(USER_COUNT, (SAMPLE_COUNT,)),
    torch.randint(ITEM_COUNT, (SAMPLE_COUNT,)),
)
likes = (torch.randn(USER_COUNT, 4)[users] * torch.randn(ITEM_COUNT, 4)[items]).sum(1) > 0
clicks = TensorDataset(user_ids[users], item_ids[items], likes.float())


class Recommender(nn.Module):
    def __init__(self, client):
        super().__init__()

        def create_embedding(name, seed):
            initializer = shoal.Initializer.normal(stddev=0.1, seed=seed)
            table = client.embedding_table(name, DIMENSION, initializer=initializer)
            return shoal.torch.Embedding(table, shoal.Optimizer.adagrad(0.2, initial_accumulator=0))

        self.users, self.items = create_embedding("users", 1), create_embedding("items", 2)
        self.head = nn.Linear(DIMENSION, 1)

    def forward(self, users, items):
        return self.head(self.users(users) * self.items(items)).squeeze(1)


with shoal.Client() as client:
    model = Recommender(client)
    optimizer = torch.optim.Adam(model.parameters(), 0.02)
    loader = DataLoader(TensorDataset(*clicks[TEST_COUNT:]), batch_size=1000, shuffle=True)

    with shoal.torch.Elastic(model, optimizer) as elastic:
        for epoch in elastic.epochs(5):
            model.train()
            for users, items, likes in elastic.batches(loader):
                optimizer.zero_grad()
                nn.functional.binary_cross_entropy_with_logits(
                    model(users, items), likes
                ).backward()
                if elastic.commit():  # Sends the gradients of the rows to the servers.
                    optimizer.step()

            model.eval()
            users, items, likes = clicks[:TEST_COUNT]
            accuracy = ((model(users, items) > 0) == likes).float().mean().item()
            if elastic.group.rank == 0:
                print(f"epoch {epoch}: accuracy {accuracy:.3f}, {len(model.users.table)} users")
