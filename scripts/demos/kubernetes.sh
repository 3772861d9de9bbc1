# shellcheck shell=bash
# Trains in the pods of a test cluster on this machine, and deletes a worker's pod and the driver's.
. scripts/lib/kubernetes.sh
. scripts/lib/training.sh

delete_pod() {
    log_info "kubectl delete pod --selector $1"
    kubectl delete pod --selector "$1" --wait=false </dev/null
}

# Forwards the job's output, deletes the two pods in turn, and fails unless both are replaced.
delete_pods_during_output() {
    local line stage=training job_id=''
    while IFS= read -r line; do
        [[ $line == *'step '*[1-9]'00: loss'* ]] || echo "$line"
        case $stage:$line in
        training:*'is the Service shoal-'*)
            job_id=${line#*Service shoal-} job_id=${job_id%% *}
            ;;
        training:*'in a group of 4'*)
            stage=worker
            delete_pod "job-name=shoal-$job_id-worker-2"
            ;;
        worker:*'has joined'*)
            stage=driver
            delete_pod app.kubernetes.io/component=driver
            ;;
        driver:*'has taken over'*)
            stage=finished
            ;;
        esac
    done
    [[ $stage == finished ]] || log_info 'the job ended before both pods were replaced'
    [[ $stage == finished ]]
}

if [[ -v SHOAL_TEST_CLUSTER ]]; then
    train_and_compare 10000 delete_pods_during_output build/release/bin/shoal run --on kubernetes --image shoal-test
else
    build_preset release shoal_command logistic_regression
    log_info 'starting etcd, an API server, a scheduler, a controller manager and a test node'
    run_with_cluster build/release/bin scripts/demo kubernetes
fi
