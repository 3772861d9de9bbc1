# shellcheck shell=bash
# Shoal's gRPC client and server against grpcio.
run_pytest tests/rpc
