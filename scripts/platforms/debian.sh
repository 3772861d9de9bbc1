# shellcheck shell=bash
# The packages in a new, minimal Debian: first those that bundle their libraries, then the .deb.
ensure_debian_packages debootstrap
[[ -n ${SHOAL_DIST:-} ]] || scripts/package

root=$(mktemp -d)
trap 'run_as_root rm -rf --one-file-system "$root"' EXIT
chmod 755 "$root"
log_info 'creating the system'
run_as_root debootstrap --variant=minbase bookworm "$root" >/dev/null
run_as_root cp -r "${SHOAL_DIST:-dist}" "$root/dist"
run_as_root cp -r tests/packages/consumer "$root/consumer"

# Debian 12's Python is too old, so the new system gets a copy of the one on PATH. The wheel and its
# dependency are installed from outside, where pip is configured.
ensure_python_packages pip
run_as_root cp -a "$(python -c 'import sys; print(sys.base_prefix)')/" "$root/python"
run_as_root "${venv:?}/bin/pip" install --quiet --disable-pip-version-check --no-compile \
    --ignore-installed --prefix "$root/python" "$root"/dist/*.whl
run_as_root unshare --mount --pid --fork chroot "$root" bash -euo pipefail <<'SCRIPT'
mount -t proc proc /proc
export DEBIAN_FRONTEND=noninteractive PATH=/usr/bin:/usr/sbin LC_ALL=C.UTF-8
install_packages() { apt-get install -y -qq --no-install-recommends "$@" </dev/null >/dev/null 2>&1; }
run_job() { [[ $("$1" run -n 2:3 --restarts 0 -- "${@:2}" </dev/null | grep -c 'total 41 of 2') == 2 ]]; }

if ldconfig -p | grep -E 'lib(nghttp2|uv|protobuf-c|jansson|isal)\.so'; then exit 1; fi
run_job /python/bin/shoal /python/bin/python3 /consumer/job.py
echo 'the wheel works with none of the libraries installed'

install_packages /dist/*.deb tcc libc6-dev
tcc /consumer/job.c -lshoal -o /job
run_job shoal /job
echo 'the .deb works'
SCRIPT
