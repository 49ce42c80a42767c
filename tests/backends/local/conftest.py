import pytest
import torch

from tests.support.tiny_models import make_model, save_model


@pytest.fixture(autouse=True)
def _one_thread():
    """Test processes run side by side, and torch's threads spin when they outnumber the cores."""
    torch.set_num_threads(1)


@pytest.fixture(scope="session")
def llama():
    return make_model()


@pytest.fixture(scope="session")
def folder(llama, tmp_path_factory):
    return save_model(llama, tmp_path_factory.mktemp("llama"))
