# shellcheck shell=bash
# Runs the suites in a directory. Sourced after common.sh.
#
# A suite is a script NAME.sh. A line "# optional" keeps it out of the default set, and suites with
# the same line "# lock: NAME" do not run at the same time.

# run_suite PATH: runs the suite, and reports its duration.
run_suite() {
    local name lock start=$SECONDS status=0
    name=$(basename "$1" .sh)
    lock=$(sed -n 's/^# lock: //p' "$1")
    log_info "$name"
    # shellcheck disable=SC2016 # Expanded by the suite's shell.
    run_locked "suite-${lock:-$name}" \
        bash -euo pipefail -O inherit_errexit -c '. scripts/lib/common.sh; . "$0"' "$1" || status=$?
    log_info "$name took $((SECONDS - start)) s"
    return "$status"
}

# run_buffered_suite RESULT_DIRECTORY PATH: prints the suite's output in one piece when it ends, and
# creates RESULT_DIRECTORY/NAME.passed if it passes.
run_buffered_suite() {
    local result
    result=$1/$(basename "$2" .sh)
    if run_suite "$2" >"$result.log" 2>&1; then touch "$result.passed"; fi
    run_locked output cat "$result.log"
}

# run_suites DIRECTORY [NAME...]: runs the named suites, or the default set, $suite_concurrency at a
# time (by default one). Prints the number that passed and failed.
run_suites() {
    local directory=$1 name failed=() default_set=()
    shift
    for name in "$directory"/*.sh; do
        grep -qx '# optional' "$name" || default_set+=("$(basename "$name" .sh)")
    done
    (($#)) || set -- "${default_set[@]}"
    for name; do
        [[ -f $directory/$name.sh ]] && continue
        echo "usage: $0 [SUITE...]    suites: $(basename -s .sh "$directory"/*.sh | xargs)" >&2
        return 2
    done
    ensure_toolchain

    if (($# > 1 && ${suite_concurrency:-1} > 1)); then
        result_directory=$(mktemp -d)
        trap 'rm -rf "$result_directory"' EXIT
        # In reverse, since the first suites keep all cores busy and the last mostly waits. xargs,
        # unlike `&`, leaves SIGINT enabled.
        # shellcheck disable=SC2016 # Expanded by the shell that xargs starts.
        printf "$directory/%s.sh\n" "$@" | tac | xargs --max-procs "$suite_concurrency" --max-args 1 \
            bash -c '. scripts/lib/common.sh; . scripts/lib/suites.sh; run_buffered_suite "$0" "$1"' \
            "$result_directory"
        for name; do
            [[ -f $result_directory/$name.passed ]] || failed+=("$name")
        done
    else
        for name; do
            run_suite "$directory/$name.sh" || failed+=("$name")
        done
    fi
    ((${#failed[@]} == 0)) || log_info "failed: ${failed[*]}"
    echo "suites: $(($# - ${#failed[@]})) passed, ${#failed[@]} failed"
    ((${#failed[@]} == 0))
}
