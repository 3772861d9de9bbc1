# shellcheck shell=bash
# Device groups over NCCL, on a machine with a GPU, which all members share.
# optional
if ! nvidia-smi --list-gpus 2>/dev/null | grep -q '^GPU '; then
    echo "error: the gpu suite needs an NVIDIA GPU, and nvidia-smi lists none" >&2
    exit 1
fi
SHOAL_TEST_DEVICE=cuda run_pytest -n 4 tests/gpu tests/pytorch/test_device_*.py
