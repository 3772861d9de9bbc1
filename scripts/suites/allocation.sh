# shellcheck shell=bash
# Exhaustion of memory, file descriptors and disk space.
build_preset asan allocation_sweep
# On tmpfs, because hundreds of runs each write a job directory.
scratch=$(mktemp -d -p /dev/shm)
trap 'rm -rf "$scratch"' EXIT
env -C "$scratch" "$PWD/build/asan/bin/allocation_sweep" 2>"$scratch/log" ||
    { sed "/^shoal: /d" "$scratch/log" && exit 1; }

run_pytest tests/allocation --numprocesses 4
