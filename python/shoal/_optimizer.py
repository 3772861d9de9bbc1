"""The update rules that a server applies."""

from typing import NamedTuple

from shoal._results import Code, Error


class Optimizer(NamedTuple):
    """The update rule of a step. Its state is stored on the server, for all clients."""

    kind: int
    learning_rate: float
    epsilon: float = 0.0
    initial_accumulator: float = 0.0
    beta1: float = 0.0
    beta2: float = 0.0

    @classmethod
    def sgd(cls, learning_rate: float) -> "Optimizer":
        return cls(0, learning_rate)

    @classmethod
    def adagrad(
        cls, learning_rate: float, *, initial_accumulator: float = 0.1, epsilon: float = 1e-7
    ) -> "Optimizer":
        return cls(1, learning_rate, epsilon, initial_accumulator)

    @classmethod
    def adam(
        cls,
        learning_rate: float,
        *,
        beta1: float = 0.9,
        beta2: float = 0.999,
        epsilon: float = 1e-7,
    ) -> "Optimizer":
        return cls(2, learning_rate, epsilon, beta1=beta1, beta2=beta2)


def check_optimizer(optimizer: object) -> Optimizer:
    if not isinstance(optimizer, Optimizer):
        raise Error(
            Code.INVALID_ARGUMENT,
            f"optimizer is a {type(optimizer).__name__}, expected a shoal.Optimizer, such as "
            "shoal.Optimizer.adagrad(0.1): the servers apply the steps",
        )
    return optimizer
