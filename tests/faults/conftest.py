import pytest

from tests.support.network import only_loopback
from tests.support.upstream import Upstream


@pytest.fixture
def isolated():
    with only_loopback():
        yield


@pytest.fixture
def project(isolated, project):
    return project


@pytest.fixture
def upstream(isolated):
    with Upstream() as upstream:
        yield upstream
