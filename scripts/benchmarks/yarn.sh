# shellcheck shell=bash
# The time from `shoal run --on yarn` to the first collective, on the minicluster.
. scripts/lib/yarn.sh
ensure_python_packages pip
build_yarn
build_preset bench shoal_command launch_shoal
start_minicluster
python bench/yarn/submission.py build/bench/bin
