# shellcheck shell=bash
# The test cluster: Kubernetes's control plane from conda-forge, and tests/kubernetes/node.py.

kubernetes_version=1.34.3
etcd_version=3.4.16
# shellcheck disable=SC2154 # Set by common.sh.
kubernetes_directory=$cache_directory/kubernetes-$kubernetes_version

install_missing_kubernetes() {
    [[ -f $kubernetes_directory/installed ]] && return
    require_version micromamba 2 "$(micromamba --version 2>/dev/null)"
    log_info "installing Kubernetes $kubernetes_version"
    rm -rf "$kubernetes_directory"
    micromamba create --quiet --yes --prefix "$kubernetes_directory" --override-channels --channel conda-forge \
        "kubernetes-server=$kubernetes_version" "kubernetes-client=$kubernetes_version" "etcd=$etcd_version"
    touch "$kubernetes_directory/installed"
}

# run_with_cluster BIN_DIRECTORY COMMAND...: runs the command where kubectl reaches a new test
# cluster, whose pods have BIN_DIRECTORY on PATH. It needs root, or user namespaces.
run_with_cluster() {
    ensure_debian_packages iproute2 util-linux mount hostname openssl procps
    run_locked kubernetes install_missing_kubernetes
    activate_venv
    PATH=$kubernetes_directory/bin:$PATH PYTHONPATH=$PWD/tests python -m kubernetes.cluster "$@"
}
