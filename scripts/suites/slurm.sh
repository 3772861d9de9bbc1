# shellcheck shell=bash
# The Slurm backend, on a slurmctld and two slurmd that the tests start for themselves.
ensure_debian_packages slurmctld slurmd slurm-client munge
run_pytest tests/slurm
