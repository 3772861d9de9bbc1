# shellcheck shell=bash
# Undisturbed elastic training with Trainer and Lightning, compared with their DDP on Gloo.
ensure_python_packages numpy torch transformers accelerate lightning
build_preset bench shoal_python shoal_command
PYTHONPATH=build/bench/python python bench/frameworks/compare.py --shoal build/bench/bin/shoal
