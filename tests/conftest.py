import os
import sys
from pathlib import Path

import pytest

from ftrun.settings_sources import without_settings
from support import tiny

pytest_plugins = ["support.s3_server"] if (Path(__file__).parent / "support/s3_server.py").exists() else []


@pytest.fixture(scope="session", autouse=True)
def private_environment(tmp_path_factory):
    """No test sees the developer's settings, keys or caches, or reaches beyond this machine."""
    with pytest.MonkeyPatch.context() as patch:
        kept = without_settings(os.environ)
        for name in list(os.environ):
            if name not in kept or name.startswith(("AWS_", "S3_", "HF_TOKEN", "WANDB_", "SLURM_", "PET_")):
                patch.delenv(name)
        cache = tmp_path_factory.mktemp("cache")
        patch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
        patch.setenv("FTRUN_CACHE_DIR", str(cache / "ftrun"))
        patch.setenv("HF_HOME", str(cache / "huggingface"))
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("GLOO_SOCKET_IFNAME", "lo")
        patch.setenv("OMP_NUM_THREADS", "1")
        yield


def pytest_runtest_setup(item):
    if item.get_closest_marker("cuda"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def tiny_llama(tmp_path_factory):
    return tiny.make_model(tmp_path_factory.mktemp("llama"))
