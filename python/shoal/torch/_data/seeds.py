"""Runs a sampler's or a data set's code on random generators that are the same on all members."""

import contextlib
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

type _States = tuple[Any, Any, torch.Tensor]


def derive_seed(*keys: int) -> int:
    """Returns a 32-bit seed that depends on all the non-negative `keys`."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])


class PrivateRandomState:
    """A state for the global CPU generators of Python, NumPy and PyTorch."""

    def __init__(self) -> None:
        # NumPy's generator is exchanged whole, since copying its state takes 50 microseconds.
        self._states: _States = random.getstate(), np.random.MT19937(0), torch.get_rng_state()

    @contextlib.contextmanager
    def activate(self, seed: int | None = None) -> Iterator[None]:
        """The block draws from `seed`, or continues the previous block's sequence.

        It does not disturb the program's sequence.
        """
        program_states = _exchange_states(self._states)
        try:
            if seed is not None:
                random.seed(seed)
                np.random.seed(seed)
                torch.default_generator.manual_seed(seed)
            yield
        finally:
            self._states = _exchange_states(program_states)


def _exchange_states(states: _States) -> _States:
    previous = random.getstate(), np.random.get_bit_generator(), torch.get_rng_state()
    random.setstate(states[0])
    np.random.set_bit_generator(states[1])
    torch.set_rng_state(states[2])
    return previous
