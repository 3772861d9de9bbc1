# shellcheck shell=bash
# The command and its launcher, with real processes. Most tests only wait, so there are more test
# workers than cores.
ensure_debian_packages man-db unzip
run_pytest tests/launch --numprocesses 4 --dist worksteal
