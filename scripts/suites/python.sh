# shellcheck shell=bash
# The package's types, and Group, Server and Client: on the newest Python, unless they need TensorFlow.
ensure_test_packages
mypy python/shoal python/_shoal_torch.py &
run_pytest tests/python -m tensorflow
wait $!

# shellcheck disable=SC2034 # Read by activate_venv.
python_version=${python_version_max:?}
run_pytest tests/python -m 'not tensorflow'
