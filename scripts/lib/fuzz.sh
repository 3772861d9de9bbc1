# shellcheck shell=bash
# Building and running the fuzz targets. Sourced after common.sh.

# build_fuzzers: builds the targets, and lists their names in the array `fuzzers`.
build_fuzzers() {
    ensure_debian_packages clang-22 libclang-rt-22-dev
    build_preset fuzz fuzzers
    fuzzers=(build/fuzz/bin/fuzz_*)
    fuzzers=("${fuzzers[@]##*/fuzz_}")
}

# run_fuzzer NAME CORPUS OPTION...: saves new inputs in CORPUS, and a failing one in build/fuzz.
run_fuzzer() {
    local name=$1 directories=("$2")
    shift 2
    mkdir -p "${directories[0]}"
    [[ ! -d tests/fuzz/seeds/$name ]] || directories+=("tests/fuzz/seeds/$name")
    "build/fuzz/bin/fuzz_$name" -timeout=30 -artifact_prefix="build/fuzz/$name-" "$@" "${directories[@]}"
}
