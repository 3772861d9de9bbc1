"""Polling for a condition that another process or thread brings about."""

import time

TIMEOUT_SECONDS = 90
POLL_INTERVAL_SECONDS = 0.005


def wait_until(condition, description, timeout_seconds=TIMEOUT_SECONDS):
    """Calls `condition` until it returns a true value, and returns that value."""
    deadline = time.monotonic() + timeout_seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out after {timeout_seconds} s: {description}"
        time.sleep(POLL_INTERVAL_SECONDS)
    return result
