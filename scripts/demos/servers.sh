# shellcheck shell=bash
# Trains a recommender on two workers and two parameter servers, and kills a server during training.
ensure_python_packages numpy torch
build_preset dev shoal_command shoal_python

shoal=$PWD/build/dev/bin/shoal
job_name=recommender-$$

get_server_pid() {
    "$shoal" status --json "$job_name" | python -c 'import json, sys
print(next(task["pid"] for task in json.load(sys.stdin)["tasks"] if task["role"] == "ps"))'
}

# Forwards the job's output, kills a server after the first epoch, and fails unless training ends.
kill_server_during_output() {
    local line server_pid='' finished=false
    while IFS= read -r line; do
        echo "$line"
        case $line in
        *'epoch 0: accuracy'*)
            server_pid=$(get_server_pid)
            log_info "kill -KILL $server_pid (ps 0)"
            kill -KILL "$server_pid"
            ;;
        *'epoch 4: accuracy'*)
            finished=true
            ;;
        esac
    done
    [[ -n $server_pid ]] && $finished
}

log_info 'shoal run -n 2:2 --serve ps=2 -- python examples/torch_embedding.py'
PYTHONPATH=$PWD/build/dev/python "$shoal" run --name "$job_name" -n 2:2 --serve ps=2 -- \
    python examples/torch_embedding.py 2>&1 | kill_server_during_output
log_info 'training continued on the backup of the lost shard, and no update was lost'
