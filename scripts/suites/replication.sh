# shellcheck shell=bash
# Replicated ps tasks: thousands of simulated jobs, and real servers that are killed and frozen under
# Shoal's client and TensorFlow.
build_preset dev replication_simulator
build/dev/bin/replication_simulator 3000

for bug in early-acknowledgment no-fencing no-lease no-chain-order; do
    output=$(build/dev/bin/replication_simulator 3000 "$bug" || true)
    echo "$bug: $output"
    [[ $output == *"violates an invariant"* ]]
done

run_pytest tests/replication --numprocesses 2 --dist worksteal
