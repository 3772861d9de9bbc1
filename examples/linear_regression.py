"""Fits a line on a group that may shrink and grow.

shoal run -n 2:4 -- python examples/linear_regression.py
"""

import numpy as np
import shoal

weights, step = np.zeros(3), np.zeros(1, np.int64)
with shoal.Group() as group:
    random = np.random.default_rng(group.member)
    while step < 200:
        group.sync(weights, step)  # A joining member receives both from an existing one.
        x = random.normal(size=(32, 3))
        gradient = x.T @ (x @ weights - x @ [2, -3, 1]) / len(x)
        group.allreduce(gradient, op="avg")  # Averages over the surviving members.
        weights -= 0.1 * gradient
        step += 1
    if group.rank == 0:
        print("weights:", weights.round(3))
