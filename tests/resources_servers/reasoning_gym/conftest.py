from contextlib import closing

import pytest

from resources_servers.reasoning_gym.config import ReasoningGymConfig
from resources_servers.reasoning_gym.pool import WorkerPool


@pytest.fixture(scope="session")
def pool():
    with closing(WorkerPool(ReasoningGymConfig(num_processes=1, grading_timeout=2))) as pool:
        yield pool
