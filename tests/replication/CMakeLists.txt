shoal_test_program(replication_simulator simulator/copies.c simulator/main.c simulator/world.c)

# Few enough seeds for the sanitizer builds. scripts/suites/replication.sh runs thousands.
add_test(NAME replication_simulator COMMAND replication_simulator 100)
