# shellcheck shell=bash
# Builds the packages, installs each outside the checkout, and runs a job with it.
# lock: maven
ensure_debian_packages ccache git make
ensure_test_packages

# Four builds share the objects of one. The compiler's name is part of the cache's key.
export CC=cc CMAKE_C_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD
SHOAL_NEWEST_PYTHON=$(ensure_venv "${python_version_max:?}")/bin/python
export SHOAL_NEWEST_PYTHON SHOAL_DIST=$PWD/build/dist
rm -rf "$SHOAL_DIST"
scripts/package "$SHOAL_DIST"
pytest -q tests/packages --numprocesses 2 --dist loadfile
