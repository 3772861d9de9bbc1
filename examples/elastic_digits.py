"""Trains on handwritten digits with PyTorch, and continues when workers are killed.

pip install torch scikit-learn
shoal run -n 2:4 -- python examples/elastic_digits.py

The lines marked with a number are the only differences from a single-process script.
"""

import torch
from shoal.torch import Elastic, Sampler
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

EPOCHS = 30

pixels, digits = load_digits(return_X_y=True)
images, labels = torch.tensor(pixels / 16, dtype=torch.float32), torch.tensor(digits)
is_held_out = torch.arange(len(labels)) % 5 == 0
dataset = TensorDataset(images[~is_held_out], labels[~is_held_out])

torch.manual_seed(0)
model = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 10))
optimizer = torch.optim.Adam(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, EPOCHS)
loader = DataLoader(dataset, batch_sampler=Sampler(dataset, batch_size=64))  # 1
elastic = Elastic(model, optimizer, scheduler)  # 2

for epoch in elastic.epochs(EPOCHS):  # 3
    for inputs, targets in elastic.batches(loader):  # 4
        optimizer.zero_grad()
        nn.functional.cross_entropy(model(inputs), targets).backward()
        if elastic.commit():  # 5
            optimizer.step()
    scheduler.step()

    if elastic.group.rank == 0:
        predictions = model(images[is_held_out]).argmax(1)
        accuracy = (predictions == labels[is_held_out]).float().mean()
        print(f"epoch {epoch}: accuracy {accuracy:.3f} with members {elastic.group.members}")
