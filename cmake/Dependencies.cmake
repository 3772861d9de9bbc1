# Also read by the installed package file, since the static library needs these when it is linked.
find_package(Threads REQUIRED)
find_package(PkgConfig REQUIRED)
set(SHOAL_PKG_CONFIG_MODULES libnghttp2 libuv libprotobuf-c jansson libssl libcrypto libisal)
pkg_check_modules(shoal_dependencies REQUIRED IMPORTED_TARGET ${SHOAL_PKG_CONFIG_MODULES})
set(SHOAL_LIBRARIES PkgConfig::shoal_dependencies Threads::Threads ${CMAKE_DL_LIBS} m)
