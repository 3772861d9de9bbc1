# shellcheck shell=bash
# Trains in four containers of a YARN cluster on this machine, and kills one during training.
. scripts/lib/training.sh
. scripts/lib/yarn.sh

get_parent_pid() {
    awk '/^PPid:/ { print $2 }' "/proc/$1/status"
}

# Appends the container's pid to each member's startup line, so that the demo kills the container.
append_container_pids() {
    local line
    while IFS= read -r line; do
        [[ $line != *'member '*' is pid '* ]] ||
            line+=", in the container whose pid is $(get_parent_pid "$(get_parent_pid "${line##* }")")"
        echo "$line"
    done
}

run_on_yarn() {
    build/release/bin/shoal run --on yarn "$@" 2>&1 | append_container_pids
}

build_preset release shoal_command logistic_regression
build_yarn
log_info 'starting a ResourceManager and two NodeManagers'
start_minicluster
train_and_kill_member run_on_yarn
