# shellcheck shell=bash
# The Kubernetes backend, on a real control plane with a test node. It needs root, or user namespaces.
. scripts/lib/kubernetes.sh
build_preset dev
ensure_test_packages
run_with_cluster build/dev/bin pytest -q tests/kubernetes --numprocesses 4 --dist worksteal
