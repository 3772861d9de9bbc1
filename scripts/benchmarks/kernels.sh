# shellcheck shell=bash
# Each family of native kernels compared with TensorFlow's own.
ensure_tensorflow
build_preset bench bench_kernels
NO_GCE_CHECK=true TF_CPP_MIN_LOG_LEVEL=3 PYTHONPATH=tests \
    python -P bench/kernels.py build/bench/bin/bench_kernels
