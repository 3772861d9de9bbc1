"""Exchanges one integer between all members, for decisions that they must make together."""

import array

from shoal import Code, Error, Group


def gather_values(group: Group, value: int) -> dict[int, int]:
    """Returns the `value` of each surviving member by member id, in rank order."""
    while True:
        values = array.array("q", [0] * group.size)
        try:
            outcome = group.allgather(array.array("q", [value]), values)
        except Error as error:
            if error.code != Code.ABORTED:
                raise
        else:
            return dict(zip(outcome.members, values, strict=True))
