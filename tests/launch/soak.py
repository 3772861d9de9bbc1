"""The long form of test_failover.py's repeated kills, for scripts/soak."""

from launch.failover import kill_drivers_repeatedly
from launch.jobs import User


def test_a_hundred_driver_kills_restart_no_task(shoal: User) -> None:
    kill_drivers_repeatedly(shoal, 100)
