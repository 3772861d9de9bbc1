# shellcheck shell=bash
# The Java API compared with C: allreduce, the client and server startup. COUNTS overrides the sizes.
. scripts/lib/java.sh
build_preset bench shoal_command bench_java_baseline
run_maven -Dshoal.build="$PWD/build/bench" --projects core package -Dmaven.test.skip

temporary_directory=$(mktemp -d)
trap 'rm -rf "$temporary_directory"' EXIT
jars=(java/core/target/shoal-*.jar)
javac -Xlint:all -Werror -cp "${jars[0]}" -d "$temporary_directory" bench/java/*.java
read -r -a counts <<<"${COUNTS:-1 256 4099 65536 1000003 16777216}"
java --enable-native-access=ALL-UNNAMED -cp "$PWD/${jars[0]}:$temporary_directory" \
    Compare "$PWD/build/bench/bin" "$temporary_directory" "${counts[@]}"
