# shellcheck shell=bash
# The CPU that a ps spends on a training step, and the steps in a second, compared with TensorFlow's ps.
ensure_tensorflow
build_preset release shoal_command
PYTHONPATH=tests python bench/training/compare.py build/release/bin
