# shellcheck shell=bash
# Saving and restoring checkpoints, compared with a stock TensorFlow server.
build_preset release shoal_command
ensure_tensorflow
PYTHONPATH=tests NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=2 python bench/checkpoint.py build/release/bin
