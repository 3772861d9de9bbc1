# cmake -DPROGRAM=FILE -DOUTPUT_DIRECTORY=DIR -P CopyLibraries.cmake
#
# Copies the shared libraries that PROGRAM loads, except those of glibc, to OUTPUT_DIRECTORY under
# their DT_NEEDED names, and lists the names in libraries.txt.
cmake_minimum_required(VERSION 4.4)

file(GET_RUNTIME_DEPENDENCIES EXECUTABLES ${PROGRAM} RESOLVED_DEPENDENCIES_VAR libraries
  PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so")
file(MAKE_DIRECTORY ${OUTPUT_DIRECTORY})
set(names "")
foreach(library ${libraries})
  cmake_path(GET library FILENAME name)
  file(COPY_FILE ${library} ${OUTPUT_DIRECTORY}/${name} ONLY_IF_DIFFERENT)
  string(APPEND names "${name}\n")
endforeach()
file(WRITE ${OUTPUT_DIRECTORY}/libraries.txt "${names}")
