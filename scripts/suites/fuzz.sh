# shellcheck shell=bash
# Each fuzz target for a second or two, from its seeds alone. scripts/fuzz makes long runs.
. scripts/lib/fuzz.sh

build_fuzzers
corpus_directory=$(mktemp -d)
trap 'rm -rf "$corpus_directory"' EXIT
for name in "${fuzzers[@]}"; do
    run_fuzzer "$name" "$corpus_directory/$name" -seed=1 -max_total_time=1 2>"$corpus_directory/log" ||
        { tail -n 80 "$corpus_directory/log" && exit 1; }
    echo "$name: $(tail -n 1 "$corpus_directory/log")"
done
