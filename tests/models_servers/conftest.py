import fcntl
import os

import pytest

from tests.support.models import SMOL, train_tiny_model


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """It takes half a minute to train, so pytest's workers share one."""
    own = tmp_path_factory.getbasetemp()
    shared = own.parent if "PYTEST_XDIST_WORKER" in os.environ else own
    with open(shared / "tiny_model.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (folder := shared / "tiny_model").exists():
            train_tiny_model(tmp_path_factory.mktemp("tiny_model")).rename(folder)
    return folder


@pytest.fixture(scope="session")
def tokenizer():
    from transformers import AutoTokenizer

    return AutoTokenizer.from_pretrained(SMOL)
