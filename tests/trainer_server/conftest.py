import pytest

from tests.support.training import save_guesser


@pytest.fixture(scope="session")
def guesser(tmp_path_factory):
    return save_guesser(tmp_path_factory.mktemp("guesser"))
