import os

from pytorch.conftest import kill_children_after_test  # noqa: F401

# Otherwise torch.cuda.is_available() initializes CUDA, which forked members could then not use.
os.environ["PYTORCH_NVML_BASED_CUDA_CHECK"] = "1"
