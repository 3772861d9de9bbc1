# shellcheck shell=bash
# Encrypted allreduce between test hosts, compared with the links' bound and with unencrypted Gloo.
ensure_debian_packages iproute2 util-linux hostname
ensure_python_packages torch numpy
build_preset bench shoal_command collectives_shoal
PYTHONPATH=tests python bench/collectives/encryption.py
