# shellcheck shell=bash
# Functions for installing dependencies and building. Sourced from the project's root directory.

cache_directory=${XDG_CACHE_HOME:-$HOME/.cache}/shoal

# The oldest supported Python, which is the default, and the newest, which some suites also test.
python_version_min=$(<.python-version)
# shellcheck disable=SC2034 # Read by the suites.
python_version_max=3.15

log_info() {
    printf '== %s\n' "$*" >&2
}

run_as_root() {
    if ((EUID == 0)); then "$@"; else sudo "$@"; fi
}

# run_locked NAME COMMAND...: runs the command while no concurrent suite holds the lock NAME.
run_locked() {
    mkdir -p build/locks
    (
        flock 9
        "${@:2}" 9>&- # A process that outlives the command must not keep the lock.
        exit
    ) 9>"build/locks/$1"
}

# require_version NAME MINIMUM FOUND: exits unless FOUND, empty for a missing tool, is at least MINIMUM.
require_version() {
    local name=$1 minimum=$2 found=$3
    [[ -n $found ]] && printf '%s\n' "$minimum" "$found" | sort --check=quiet --version-sort && return
    echo "error: Shoal needs $name $minimum or later on PATH, but found ${found:-none}" \
        "(see docs/installing.md)" >&2
    exit 1
}

# ensure_debian_packages PACKAGE...: installs those that are missing.
ensure_debian_packages() {
    local package missing=()
    for package; do
        [[ $(dpkg-query -W -f '${db:Status-Status}' "$package" 2>/dev/null) == installed ]] ||
            missing+=("$package")
    done
    ((${#missing[@]})) || return 0
    log_info "installing ${missing[*]}"
    run_locked apt run_as_root apt-get update -qq
    run_locked apt run_as_root env DEBIAN_FRONTEND=noninteractive \
        apt-get -o DPkg::Lock::Timeout=600 install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# ensure_venv VERSION: creates the project's virtual environment for that Python, and prints its path.
ensure_venv() {
    run_locked "venv-$1" create_missing_venv "$1"
}

create_missing_venv() {
    local venv=$cache_directory/venv-$1 found
    if ! [[ -x $venv/bin/pip && -x $venv/bin/python ]]; then
        # pyenv's shims would otherwise offer only the version in .python-version.
        found=$(PYENV_VERSION=$1 "python$1" --version 2>/dev/null) || true
        require_version "python$1" "$1" "${found#Python }"
        PYENV_VERSION=$1 "python$1" -m venv --clear "$venv"
    fi
    echo "$venv"
}

# Sets `venv` to the virtual environment of $python_version (by default the oldest supported), and
# puts that first on PATH.
activate_venv() {
    venv=$(ensure_venv "${python_version:-$python_version_min}")
    [[ $PATH == "$venv/bin:"* ]] || PATH=$venv/bin:$PATH
}

# ensure_python_packages REQUIREMENT...: activates the virtual environment, and installs them in it.
ensure_python_packages() {
    activate_venv
    run_locked "${venv##*/}" "$venv/bin/pip" install --quiet --disable-pip-version-check "$@"
}

# Activates the virtual environment, and installs its dependency group from pyproject.toml. That
# is installed whole, so that no suite replaces a package that a concurrent one is using.
ensure_test_packages() {
    activate_venv
    cmp --quiet pyproject.toml "$venv/installed-pyproject.toml" && return
    if [[ $venv == *-$python_version_min ]]; then
        ensure_tensorflow --group test-oldest-python
    else
        ensure_python_packages --group test
    fi
    cp pyproject.toml "$venv/installed-pyproject.toml"
}

# ensure_tensorflow [REQUIREMENT...]: installs the package's `tensorflow` extra, and the arguments.
ensure_tensorflow() {
    local script='import tomllib
print(*tomllib.load(open("pyproject.toml", "rb"))["project"]["optional-dependencies"]["tensorflow"], sep="\n")'
    local requirements
    venv=$(ensure_venv "$python_version_min")
    mapfile -t requirements < <("$venv/bin/python" -c "$script")
    ensure_python_packages "${requirements[@]}" "$@"
}

ensure_toolchain() {
    require_version "GCC (${CC:-cc})" 16 "$("${CC:-cc}" -dumpversion 2>/dev/null)"
    require_version CMake 4.4 "$(cmake --version 2>/dev/null | awk 'NR == 1 { print $3 }')"
    ensure_debian_packages libc6-dev ninja-build pkgconf protobuf-c-compiler libprotobuf-c-dev \
        libnghttp2-dev libuv1-dev libjansson-dev libssl-dev libisal-dev uthash-dev
}

# configure_preset PRESET [CMAKE_OPTION...]: configures build/PRESET.
configure_preset() {
    local preset=$1 options=("${@:2}")
    ensure_toolchain
    [[ $preset == release || $preset == bench ]] || ensure_debian_packages libcmocka-dev
    if [[ $preset == dev || $preset == bench ]]; then
        options+=("-DPython_EXECUTABLE=$(ensure_venv "$python_version_min")/bin/python")
    fi
    cmake --preset "$preset" --log-level=WARNING "${options[@]}" >/dev/null
}

configure_missing_preset() {
    [[ -f build/$1/build.ninja ]] || configure_preset "$1"
}

# build_preset PRESET [TARGET...]: builds in build/PRESET.
build_preset() {
    local preset=$1
    shift
    run_locked "$preset" configure_missing_preset "$preset"
    run_locked "$preset" cmake --build "build/$preset" ${1:+--target "$@"} -- --quiet
}

# run_pytest ARGUMENT...: runs pytest against the programs in build/dev.
run_pytest() {
    build_preset dev
    ensure_test_packages
    pytest -q "$@"
}
