# shellcheck shell=bash
# Programs and job directories from earlier releases, and the public headers as C11 and C++.
ensure_debian_packages git
run_pytest tests/compatibility
