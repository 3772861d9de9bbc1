# shellcheck shell=bash
# An undisturbed step and the recovery from a kill on GPUs, compared with DDP on NCCL under torchrun.
# optional
ensure_python_packages torch numpy
build_preset bench shoal_python bin/shoal
python bench/gpu/compare.py
