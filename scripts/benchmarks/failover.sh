# shellcheck shell=bash
# Step times without a driver, a takeover of 1,000 members, and recovery compared with torchrun.
ensure_python_packages torch numpy
build_preset bench failover_bench
python bench/failover/compare.py
