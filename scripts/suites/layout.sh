# shellcheck shell=bash
# The order of the source directories, and the uniqueness of type names.
ensure_test_packages
pytest -q tests/layout
