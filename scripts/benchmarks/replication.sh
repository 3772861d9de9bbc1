# shellcheck shell=bash
# What a ps's death costs, and what replication costs, for Shoal's client and for TensorFlow.
ensure_tensorflow
build_preset bench shoal_command shoal_python
PYTHONPATH=build/bench/python:tests:bench/training python bench/replication/compare.py build/bench/bin
