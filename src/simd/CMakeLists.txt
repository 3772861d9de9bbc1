# shoal_simd_sources(SOURCE...): builds each source once per instruction set. See isa.h.
function(shoal_simd_sources)
  # Disables fused multiply-add, which only some instruction sets have and which changes rounding.
  set(common_flags -ftree-vectorize -ffp-contract=off -fno-math-errno -fno-trapping-math
    -fopenmp-simd)
  if(SHOAL_SANITIZE)
    list(APPEND common_flags -DSHOAL_SANITIZED)
  endif()
  set(avx2_flags -mavx2 -mf16c)
  set(avx512_flags ${avx2_flags} -mavx512f -mavx512bw -mavx512dq -mavx512vl
    -mprefer-vector-width=512)
  set(isas baseline)
  if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64|amd64")
    list(APPEND isas avx2 avx512)
  endif()

  foreach(source ${ARGN})
    foreach(isa ${isas})
      set(unit ${CMAKE_CURRENT_SOURCE_DIR}/${source})
      if(NOT isa STREQUAL baseline)
        # A target compiles a file only once, so the other sets use a generated wrapper.
        set(wrapper ${CMAKE_CURRENT_BINARY_DIR}/${isa}_${source})
        file(CONFIGURE OUTPUT ${wrapper} CONTENT "#include \"${unit}\"\n")
        set(unit ${wrapper})
      endif()
      target_sources(shoal_objects PRIVATE ${unit})
      set_property(SOURCE ${unit} TARGET_DIRECTORY shoal_objects
        PROPERTY COMPILE_OPTIONS ${common_flags} ${${isa}_flags} -DSHOAL_ISA=${isa})
    endforeach()
  endforeach()
endfunction()

target_sources(shoal_objects PRIVATE cast.c copy.c reduce.c isa.c map.c)
shoal_simd_sources(cast_loops.c convert_loops.c reduce_loops.c map_loops.c optimizer_float32.c
  optimizer_float64.c philox_loops.c)
