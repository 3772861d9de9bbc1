# shellcheck shell=bash
# The torch.distributed backend, elastic training and their examples, on the newest Python. The
# suite `frameworks` runs the same code on the oldest.
ensure_debian_packages iproute2 util-linux
# shellcheck disable=SC2034 # Read by activate_venv.
python_version=${python_version_max:?}
run_pytest -n 2 tests/pytorch
