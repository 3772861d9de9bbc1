find_program(PROTOC_C protoc-c REQUIRED)

# NAME.proto becomes "proto/NAME.pb-c.h".
file(GLOB schemas CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR} *.proto)
list(TRANSFORM schemas REPLACE "\\.proto$" ".pb-c.c" OUTPUT_VARIABLE sources)
list(TRANSFORM sources PREPEND ${PROJECT_BINARY_DIR}/generated/)
list(TRANSFORM sources REPLACE "\\.c$" ".h" OUTPUT_VARIABLE headers)
list(TRANSFORM schemas PREPEND ${PROJECT_SOURCE_DIR}/)

file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/generated)
add_custom_command(OUTPUT ${sources} ${headers}
  COMMAND ${PROTOC_C} -I${PROJECT_SOURCE_DIR} --c_out=${PROJECT_BINARY_DIR}/generated ${schemas}
  DEPENDS ${schemas}
  COMMENT "Generating protobuf code")
add_custom_target(shoal_proto DEPENDS ${sources} ${headers})
add_dependencies(shoal_internal shoal_proto)
target_sources(shoal_objects PRIVATE ${sources})
