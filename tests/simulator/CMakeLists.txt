shoal_test_program(simulator
  driver_faults.c drivers.c events.c faults.c hosts.c invariants.c link_set.c main.c member.c program.c
  streams.c)

# Few enough seeds for the sanitizer builds. scripts/suites/simulator.sh runs thousands.
add_test(NAME simulator COMMAND simulator --count 300)
