"""Redirects what Trainer has no hook for."""

import contextlib
from collections.abc import Iterator
from typing import Any


@contextlib.contextmanager
def replace_attributes(owner: object, **values: Any) -> Iterator[None]:
    """Sets instance attributes of `owner` for the duration of the block."""
    attributes = vars(owner)
    previous = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(previous)
