# shellcheck shell=bash
# Functions for the scripts that use Java. Sourced after common.sh.

# Exits unless the java and mvn on PATH are recent enough.
require_java() {
    require_version Java 25 "$(java -version 2>&1 | awk -F '"' '/ version "/ { print $2 }')"
    require_version Maven 3.10 "$(mvn --batch-mode --version 2>/dev/null | awk '/^Apache Maven/ { print $3 }')"
}

# run_maven ARGUMENT...: runs Maven on java/pom.xml, printing only errors and the tests' output.
run_maven() {
    require_java
    # Maven exits too soon for the optimizing JIT compiler to pay off.
    MAVEN_OPTS="-XX:TieredStopAtLevel=1 -XX:+UseSerialGC ${MAVEN_OPTS:-}" \
        mvn --batch-mode --quiet --file java/pom.xml "$@"
}
