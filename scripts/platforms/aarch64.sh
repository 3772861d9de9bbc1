# shellcheck shell=bash
# The C tests, cross-compiled and run under qemu-user. Debian's cross GCC lacks C23, so Clang
# compiles, and uses that GCC's linker and runtime library.
ensure_toolchain
ensure_debian_packages clang-22 gcc-aarch64-linux-gnu libc6-dev-arm64-cross qemu-user

# The libraries are unpacked in the cache, so that the system needs no second architecture.
root=${cache_directory:?}/arm64
if [[ ! -d $root ]]; then
    log_info 'fetching the libraries for arm64'
    download_directory=$(mktemp -d)
    trap 'rm -rf "$download_directory"' EXIT
    mkdir -p "$download_directory/lists/partial"
    apt=(apt-get -qq -o APT::Architecture=arm64 -o APT::Architectures=arm64 -o APT::Sandbox::User="$(id -un)"
        -o Dir::State::Lists="$download_directory/lists" -o Dir::State::Status=/dev/null -o Dir::Cache="$download_directory")
    "${apt[@]}" update
    (cd "$download_directory" && "${apt[@]}" download libnghttp2-{14,dev} libuv1{,-dev} libprotobuf-c{1,-dev} \
        libjansson{4,-dev} libssl{3,-dev} libisal{2,-dev} libcmocka{0,-dev} uthash-dev)
    for deb in "$download_directory"/*.deb; do
        dpkg-deb --extract "$deb" "$download_directory/root"
    done
    mv "$download_directory/root" "$root"
fi

export PKG_CONFIG_SYSROOT_DIR=$root
export PKG_CONFIG_LIBDIR=$root/usr/lib/aarch64-linux-gnu/pkgconfig
build_preset aarch64
ctest --test-dir build/aarch64 --output-on-failure --parallel "$(nproc)"
