import functools

import pytest
from hypothesis import HealthCheck, settings

from tests.support.project import Project
from tests.support.tinker import offline
from tests.support.training import save_guesser
from tests.support.upstream import Upstream
from tests.support.vision_models import save_vision_model

# Other tests load the machine, so a slow example says nothing.
settings.register_profile("untimed", deadline=None, suppress_health_check=[HealthCheck.too_slow])
settings.load_profile("untimed")


@pytest.fixture
def project(tmp_path, monkeypatch):
    """An empty working folder, for commands and for code in this process."""
    with Project(tmp_path) as project:
        for name in Project.HIDDEN_VARIABLES:
            monkeypatch.delenv(name, raising=False)
        monkeypatch.chdir(tmp_path)
        yield project


@pytest.fixture(scope="module")
def module_project(tmp_path_factory):
    with Project(tmp_path_factory.mktemp("project")) as project:
        yield project


@pytest.fixture(scope="session")
def guesser(tmp_path_factory):
    return save_guesser(tmp_path_factory.mktemp("guesser"))


@pytest.fixture
def upstream():
    with Upstream() as upstream:
        yield upstream


@pytest.fixture(scope="session")
def vision_model(tmp_path_factory):
    """It gives the folder of a family's tiny model."""
    return functools.cache(lambda family: save_vision_model(tmp_path_factory.mktemp(family), family))


@pytest.fixture
def fake_tinker(guesser):
    """The test that takes it is offline."""
    from tests.support.tinker.fake import FakeTinker

    with offline(), FakeTinker(guesser) as service:
        yield service


@pytest.fixture(scope="session")
def skyrl_server(guesser, tmp_path_factory):
    from tests.support.tinker.skyrl import running_skyrl

    with running_skyrl(guesser, tmp_path_factory.mktemp("skyrl")) as service:
        yield service


@pytest.fixture
def skyrl(skyrl_server):
    """The test that takes it is offline."""
    with offline():
        yield skyrl_server


@pytest.fixture
def tinker_service(request):
    """Parametrize it indirectly, with the names of the fixtures above."""
    return request.getfixturevalue(request.param)


@pytest.fixture(scope="session")
def vla_checkpoint(tmp_path_factory):
    from tests.support.vla import save_checkpoint

    return functools.cache(lambda family: str(save_checkpoint(family, tmp_path_factory.mktemp(family))))
