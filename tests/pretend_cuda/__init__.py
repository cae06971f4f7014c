"""A stand-in for CUDA: four "cuda" devices and an "nccl" backend for a CPU build of PyTorch. Import it before torch.

    PYTHONPATH=tests torchrun --nproc-per-node 2 -m pretend_cuda script.py

docs/contributing.md says what it shows and what it cannot.
"""

import ctypes
import os
import sys
import types

from .build import built

if "torch" in sys.modules:
    raise ImportError("PyTorch looks for CUDA only once, so import pretend_cuda before it")
ctypes.CDLL(built())

from . import cuda_only, nccl, runtime  # noqa: E402
from .nccl import connections, cut_link  # noqa: E402
from .runtime import counts, take_early_frees  # noqa: E402

__all__ = ["connections", "counts", "cut_link", "take_early_frees"]

runtime.install()
cuda_only.install()
nccl.install()
os.environ["USE_HUB_KERNELS"] = "NO"  # transformers would download kernels for a GPU.
# Without its compiled kernels, bitsandbytes uses those that it has in plain PyTorch.
sys.modules["bitsandbytes.backends.cuda.ops"] = types.ModuleType("bitsandbytes.backends.cuda.ops")
