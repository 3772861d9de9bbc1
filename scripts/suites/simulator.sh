# shellcheck shell=bash
# Thousands of simulated jobs with injected faults, and a check that injected bugs are detected.
build_preset dev simulator
build/dev/bin/simulator --count 3000

for bug in no-freeze no-adopt-result no-rollback send-before-store no-term-check; do
    output=$(build/dev/bin/simulator --count 999 --inject-bug "$bug" || true)
    echo "$bug: ${output%%$'\n'*}"
    [[ $output == *"violates an invariant"* ]]
done
