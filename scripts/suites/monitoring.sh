# shellcheck shell=bash
# A job's events, status and report, with the report drawn by headless Chromium.
ensure_debian_packages chromium fonts-dejavu-core
run_pytest tests/driver --numprocesses 2 --dist worksteal
