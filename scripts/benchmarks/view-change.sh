# shellcheck shell=bash
# How the driver's work and memory for a view change grow with the number of members.
build_preset bench bench_view_change
build/bench/bin/bench_view_change
