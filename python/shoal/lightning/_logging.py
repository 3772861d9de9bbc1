"""Lets any member continue the logs of rank 0."""

import contextlib
import csv
import os
import warnings
from collections.abc import Iterator
from typing import Any

from lightning.pytorch import Trainer
from lightning.pytorch.loggers import CSVLogger, TensorBoardLogger


def _get_versioned_loggers(trainer: Trainer) -> list[CSVLogger | TensorBoardLogger]:
    """Returns the loggers that number their directory by those that exist."""
    return [each for each in trainer.loggers if isinstance(each, CSVLogger | TensorBoardLogger)]


def get_logger_versions(trainer: Trainer) -> list[int | str]:
    return [logger.version for logger in _get_versioned_loggers(trainer)]


def set_logger_versions(trainer: Trainer, versions: list[int | str]) -> None:
    for logger, version in zip(_get_versioned_loggers(trainer), versions, strict=True):
        if logger.version != version:
            logger._version, logger._experiment = version, None


def open_loggers(trainer: Trainer) -> None:
    """Opens the loggers on a new rank 0. A CSVLogger would otherwise delete the existing rows."""
    for logger in trainer.loggers:
        if isinstance(logger, CSVLogger) and logger._experiment is None:
            path = os.path.join(logger.log_dir, "metrics.csv")
            if not logger._fs.isfile(path):
                continue
            with logger._fs.open(path, "r", newline="") as file:
                column_names = next(csv.reader(file), [])
            if column_names:
                with _hide_file(logger._fs, path):
                    logger.experiment.metrics_keys = column_names


@contextlib.contextmanager
def _hide_file(file_system: Any, path: str) -> Iterator[None]:
    hidden_path = f"{path}.previous"
    file_system.mv(path, hidden_path)
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "Experiment logs directory")
            yield
    finally:
        file_system.mv(hidden_path, path)
