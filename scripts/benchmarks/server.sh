# shellcheck shell=bash
# The task server and its client compared with TensorFlow's own. Afterwards, for one table or other sizes,
# see `PYTHONPATH=tests python bench/server/compare.py --help`.
ensure_tensorflow
build_preset bench shoal_command bench_client
PYTHONPATH=tests python bench/server/compare.py
