# shellcheck shell=bash
# The demos' scenario: the example trains, loses a member, gains a replacement, and reaches the same
# model as a single process.

# Forwards the job's output, kills a member during training, and fails unless it is replaced.
kill_member_during_output() {
    local line target_pid='' killed_us='' replaced=false
    while IFS= read -r line; do
        echo "$line"
        case $line in
        *'member 2 is pid '*)
            target_pid=${line##* }
            ;;
        *'step 200: loss'*)
            log_info "kill -KILL $target_pid (member 2)"
            killed_us=${EPOCHREALTIME//[.,]/}
            kill -KILL "$target_pid"
            ;;
        *step*'lost member 2'*)
            log_info "the survivors finished their allreduce $(format_elapsed_ms "$killed_us") ms after the kill"
            ;;
        *step*'has joined'*)
            log_info "its replacement had the model $(format_elapsed_ms "$killed_us") ms after the kill"
            replaced=true
            ;;
        esac
    done
    $replaced || log_info 'the job ended before a replacement joined'
    $replaced
}

# format_elapsed_ms MICROSECONDS: prints the milliseconds since that Unix time.
format_elapsed_ms() {
    local us=$((${EPOCHREALTIME//[.,]/} - $1))
    echo "$((us / 1000)).$((us / 100 % 10))"
}

# train_and_kill_member LAUNCHER...: such as `shoal run`. The tasks must run on this machine.
train_and_kill_member() {
    train_and_compare 1500 kill_member_during_output "$@"
}

# train_and_compare STEP_COUNT FILTER LAUNCHER...: pipes the job's output through the function FILTER.
train_and_compare() {
    local example=("$PWD/build/release/bin/logistic_regression" --steps "$1") filter=$2
    shift 2
    local models=$PWD/build/demo
    mkdir -p "$models"
    rm -f "$models"/{group,alone}.txt

    log_info "$* -n 2:4 -- logistic_regression"
    "$@" -n 2:4 -- "${example[@]}" --model "$models/group.txt" 2>&1 | "$filter"

    log_info 'the same training in one process, for comparison'
    "${example[@]}" --model "$models/alone.txt" | tail -n 1
    paste "$models"/{group,alone}.txt | LC_ALL=C awk '
        { difference = $1 > $2 ? $1 - $2 : $2 - $1; if (difference > max_difference) max_difference = difference }
        NF != 2 || /nan|inf/ || difference > 1e-9 { differs = 1 }
        END {
            result = differs || !NR ? "THE MODELS DIFFER" : "the models agree"
            printf "== %s: %d weights, at most %.1e apart\n", result, NR, max_difference
            exit differs || !NR
        }'
}
