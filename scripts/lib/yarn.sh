# shellcheck shell=bash
# Hadoop's minicluster: a real ResourceManager and two NodeManagers in one JVM, on loopback.
. scripts/lib/java.sh

yarn_target=$PWD/java/yarn/target

# Builds the backend's jar and the minicluster.
build_yarn() {
    run_maven --projects yarn --activate-profiles minicluster -DskipTests package
}

run_minicluster() {
    local class_path=$yarn_target/test-classes:$PWD/java/yarn/src/minicluster/conf
    cd "$SHOAL_MINICLUSTER" || return
    umask 022
    # Hadoop binds and advertises the machine's name, so resolve that to loopback.
    echo "127.0.0.1 localhost $HOSTNAME" >hosts
    exec java -Xmx1g -XX:TieredStopAtLevel=1 -XX:+UseSerialGC -Djdk.net.hosts.file=hosts \
        -Djava.net.preferIPv4Stack=true -Djava.io.tmpdir="$PWD" \
        --add-opens java.base/java.lang=ALL-UNNAMED \
        -cp "$class_path:$yarn_target/hadoop/*" dev.shoal.yarn.MiniCluster \
        <stdin >stdout 2>cluster.log
}

stop_minicluster() {
    exec {minicluster_stdin}>&-
    kill -KILL "$minicluster_pid" 2>/dev/null || true
    wait "$minicluster_pid" 2>/dev/null || true
    # Containers outlive their NodeManager. The pids in its files may have been reused.
    local pid
    find "$SHOAL_MINICLUSTER" -name 'container_*.pid' -exec cat {} + | while read -r pid; do
        [[ $(readlink "/proc/$pid/cwd") != "$SHOAL_MINICLUSTER"/* ]] || kill -KILL "$pid" || true
    done || true
    chmod -R u+w "$SHOAL_MINICLUSTER"
    rm -rf "$SHOAL_MINICLUSTER"
}

# Starts a cluster that runs until this script exits, and configures `shoal --on yarn` to use it.
start_minicluster() {
    SHOAL_MINICLUSTER=$(mktemp -d)
    export SHOAL_MINICLUSTER
    mkfifo "$SHOAL_MINICLUSTER"/{stdin,stdout}
    run_minicluster &
    minicluster_pid=$!
    exec {minicluster_stdin}>"$SHOAL_MINICLUSTER/stdin"
    trap stop_minicluster EXIT
    if ! timeout 300 grep -qx ready "$SHOAL_MINICLUSTER/stdout"; then
        tail -n 40 "$SHOAL_MINICLUSTER/cluster.log" >&2
        return 1
    fi

    # HADOOP_HOME hides any installed `hadoop classpath`, which would override HADOOP_CLASSPATH.
    export HADOOP_HOME=$SHOAL_MINICLUSTER HADOOP_CONF_DIR=$SHOAL_MINICLUSTER/conf
    export HADOOP_CLASSPATH SHOAL_YARN_JAR=$yarn_target/shoal-yarn.jar
    local jars=("$yarn_target"/hadoop/{hadoop-client-{api,runtime},slf4j-api,*-logging}.jar)
    HADOOP_CLASSPATH=$(IFS=:; echo "${jars[*]}")
}
