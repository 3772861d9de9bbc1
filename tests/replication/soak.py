"""The long form of test_failover.py's random failures, which scripts/soak runs."""

import collections
import os
import random

import pytest
from replication.random_failures import check_random_failures


@pytest.mark.parametrize(
    "server_count, replica_count, failure_count", [(2, 2, 150), (3, 2, 250), (4, 3, 100)]
)
def test_totals_are_exact(start_job, tmp_path, server_count, replica_count, failure_count):
    options = f"--replicas={replica_count}", "--restarts=1000", "--heartbeat-timeout=3s"
    job = start_job(server_count, *options)
    rng = random.Random(os.environ.get("KILL_SEED", "1"))
    print(collections.Counter(check_random_failures(job, rng, failure_count, tmp_path / "saved")))
