add_library(group_cases OBJECT pattern.c collective_case.c ../simd/reference_reduce.c)
target_include_directories(group_cases PRIVATE ..)
target_link_libraries(group_cases PRIVATE shoal_internal)

shoal_test(test_group_threads THREADED test_threads.c $<TARGET_OBJECTS:group_cases>)
shoal_test(test_group_waiting test_waiting.c)

# scripted_member links its own copy of src/group, instrumented to call the fault injector.
get_target_property(group_sources shoal_objects SOURCES)
list(FILTER group_sources INCLUDE REGEX "/src/group/")
add_library(group_traced OBJECT ${group_sources})
target_link_libraries(group_traced PRIVATE shoal_internal)
target_compile_options(group_traced PRIVATE -fsanitize-coverage=trace-pc)
set_target_properties(group_traced PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_dependencies(group_traced shoal_objects) # For the generated headers.

shoal_test_program(scripted_member scripted_member.c fault_injector.c
  $<TARGET_OBJECTS:group_cases> $<TARGET_OBJECTS:group_traced>)
