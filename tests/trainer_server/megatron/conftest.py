import contextlib
import os
from unittest import mock

import pytest

from tests.support.project import REPOSITORY
from trainer_server.config import TrainerConfig
from trainer_server.distributed.ranks import Ranks


@pytest.fixture(scope="session")
def on_a_cpu():
    """The variables under which Megatron runs without a GPU."""
    return {"PYTHONPATH": str(REPOSITORY / "tests/support/megatron_on_a_cpu"), "OMP_NUM_THREADS": "1"}


@pytest.fixture(scope="module")
def ranks(on_a_cpu):
    with contextlib.closing(Ranks(TrainerConfig(model_server="m", sources={}, ranks=4))) as ranks:
        with mock.patch.dict(os.environ, on_a_cpu):
            ranks.gather()
        yield ranks
