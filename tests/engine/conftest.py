import pytest
import torch

from harness.tiny_models import make_model, save_model
from worker.engine.runners.native import library


@pytest.fixture(autouse=True)
def _one_thread():
    """Test processes run side by side, and torch's threads spin when they outnumber the cores."""
    torch.set_num_threads(1)


@pytest.fixture
def installed():
    """The tests that go through the backend need the kernel that the package was built with."""
    try:
        return library.load_kernel()
    except library.Unavailable as reason:
        pytest.skip(str(reason))


@pytest.fixture(scope="session")
def llama():
    return make_model()


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    return save_model(llama, tmp_path_factory.mktemp("llama"))
