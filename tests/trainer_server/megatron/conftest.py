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
def four_ranks(on_a_cpu):
    """Gives four ranks. They are started again only if an error has ended them."""
    started = []

    def ranks():
        if not started or started[-1]._closed:
            config = TrainerConfig(model_server="m", sources={}, ranks=4)
            started.append(running.enter_context(contextlib.closing(Ranks(config))))
            with mock.patch.dict(os.environ, on_a_cpu):
                started[-1].gather()
        return started[-1]

    with contextlib.ExitStack() as running:
        yield ranks
