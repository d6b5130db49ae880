import os
from pathlib import Path

import pytest
import torch

# Set before anything imports wandb, and inherited by the processes that tests start.
os.environ.update(WANDB_MODE="offline", WANDB_ERROR_REPORTING="false")
os.environ.pop("WANDB_API_KEY", None)
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"
    torch.set_num_threads(1)


def pytest_collection_modifyitems(items):
    for item in items:
        if item.get_closest_marker("gpu") and not torch.cuda.is_available():
            item.add_marker(pytest.mark.skip(reason="needs a CUDA device"))


@pytest.fixture(scope="session", autouse=True)
def _token_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("ATTNLAB_CACHE", str(tmp_path_factory.mktemp("token_cache")))
        yield


@pytest.fixture(scope="session")
def shared_data():
    """The folder of real corpora and QA sets, which the repository does not carry."""
    folder = os.environ.get("ATTNLAB_DATA")
    if not folder:
        pytest.skip("set ATTNLAB_DATA to the folder of real data")
    assert Path(folder).is_dir(), f"ATTNLAB_DATA is not a folder: {folder}"
    return Path(folder).resolve()
