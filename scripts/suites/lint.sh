# shellcheck shell=bash
# Formatting and static checks of all C, shell and Python.
ensure_debian_packages git clang-format-22 clang-tidy-22 shellcheck
ensure_test_packages

git ls-files -z '*.c' '*.h' | xargs -0 clang-format-22 --dry-run --Werror
git ls-files -z .ci/run 'scripts/*' | xargs -0 shellcheck --external-sources
ruff check --quiet
ruff format --check --quiet

build_preset dev
run-clang-tidy-22 -quiet -hide-progress -p build/dev -j "$(nproc)" "^$PWD/(?!build/)" 2>&1 |
    { grep -v -E '^$|^[0-9]+ warnings? generated' || true; }
