# Older compilers accept -std=c23 but lack #embed, constexpr or <stdckdint.h>.
set(minimum_version_GNU 16)
set(minimum_version_Clang 22)
if(CMAKE_C_COMPILER_VERSION VERSION_LESS "${minimum_version_${CMAKE_C_COMPILER_ID}}")
  message(FATAL_ERROR "Shoal needs GCC ${minimum_version_GNU} or Clang ${minimum_version_Clang}, "
    "but ${CMAKE_C_COMPILER} is version ${CMAKE_C_COMPILER_VERSION}. "
    "Set CC to a newer compiler, and delete ${PROJECT_BINARY_DIR}, which caches the old one")
endif()

set(CMAKE_C_STANDARD 23)
set(CMAKE_C_STANDARD_REQUIRED ON)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_C_VISIBILITY_PRESET hidden)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON) # For libraries outside the system's directories.
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/bin)

add_compile_definitions(_GNU_SOURCE)
add_compile_options(-Wall -Wextra -Wshadow -Wmissing-prototypes -Wvla
  -Wformat=2 -Wundef -fno-semantic-interposition)
# Unlike GCC, Clang also warns of omitted fields in the rows of a table with designated indices.
add_compile_options($<$<C_COMPILER_ID:Clang>:-Wno-missing-field-initializers>)
if(SHOAL_WERROR)
  add_compile_options(-Werror)
endif()
if(SHOAL_SANITIZE)
  add_compile_options(-fsanitize=${SHOAL_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  # GCC warns of every fence under ThreadSanitizer. Ours order memory that processes share.
  add_compile_options($<$<C_COMPILER_ID:GNU>:-Wno-tsan>)
  add_link_options(-fsanitize=${SHOAL_SANITIZE})
endif()
