# shellcheck shell=bash
# torch.distributed's collectives and DDP's steps compared with Gloo. For one table or other sizes, see
# `PYTHONPATH=build/bench/python python bench/python/compare_torch.py --help`.
ensure_python_packages torch numpy
build_preset bench shoal_python
PYTHONPATH=build/bench/python python bench/python/compare_torch.py
