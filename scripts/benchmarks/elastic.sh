# shellcheck shell=bash
# Training with a kill every 30 s: Shoal with a spare, torchrun with checkpoints, and torchft. It takes
# up to 7 minutes; `python bench/elastic/compare.py --help` has options that shorten it.
ensure_python_packages torch numpy transformers
build_preset bench shoal_python shoal_command

# torchft has no wheel for a later Python, and fails to import with the latest OpenTelemetry. It gets
# the same versions of PyTorch and Transformers.
mapfile -t versions < <(pip freeze | grep -E '^(torch|transformers)==' | cut -d+ -f1)
torchft_options=()
if torchft_venv=$(ensure_venv 3.13) &&
    "$torchft_venv/bin/pip" install --quiet --disable-pip-version-check --only-binary torchft \
        torchft 'opentelemetry-sdk<1.40' numpy "${versions[@]}"; then
    torchft_options=(--torchft-python "$torchft_venv/bin/python")
else
    echo "torchft cannot be installed, and is omitted" >&2
fi
PYTHONPATH=build/bench/python python bench/elastic/compare.py build/bench/bin/shoal "${torchft_options[@]}"
