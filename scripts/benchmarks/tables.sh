# shellcheck shell=bash
# Embedding tables compared with Shoal's dense variable and TensorFlow's hash tables. Needs 12 GiB.
ensure_tensorflow
build_preset bench shoal_command shoal_python
PYTHONPATH=tests:build/bench/python python bench/server/embedding_tables.py
