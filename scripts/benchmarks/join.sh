# shellcheck shell=bash
# What a joining member costs the survivors of elastic training, in peak memory and in waiting.
ensure_python_packages torch numpy
build_preset bench shoal shoal_python
PYTHONPATH=build/bench/python python bench/python/join.py build/bench/bin/shoal
