# shellcheck shell=bash
# The group's contract, with real processes. Many tests only wait, so there are more test workers than cores.
ensure_debian_packages iproute2
run_pytest tests/group --numprocesses 4 --dist worksteal
