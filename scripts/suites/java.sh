# shellcheck shell=bash
# The Java API's tests, and the formatter and the linter on all Java sources.
# lock: maven
. scripts/lib/java.sh
require_java
ensure_test_packages
build_preset dev shoal_command

log=$(mktemp)
trap 'rm -f "$log"' EXIT
if ! run_maven -Dshoal.build="$PWD/build/dev" -DexcludedGroups=none --projects core \
    fmt:check checkstyle:check package >"$log" 2>&1; then
    cat "$log"
    exit 1
fi
grep -h '^Tests run' java/core/target/surefire-reports/*.txt

# The tests ran on the class directory, so check the packaged jar too.
jars=(java/core/target/shoal-*.jar)
java --enable-native-access=ALL-UNNAMED -cp "${jars[0]}" examples/java/Allreduce.java |
    grep 'found y = 3.0 x + 2.0'
