import pytest


@pytest.fixture(autouse=True)
def one_thread_without_gradients():
    import torch

    torch.set_num_threads(1)
    with torch.no_grad():
        yield
