"""The engine's side of its key, in real processes. `test_contract` tries the real engines."""

import os
import socket
import subprocess
import sys

import pytest

from models_servers.sglang_model.app import SGLang
from models_servers.tokens.engine_key import KEY_FOLDER, engine_key, without_key
from models_servers.vllm_model.app import Vllm, VllmConfig
from ng_core.scrubbing import Scrubber
from tests.support.project import request

ENVIRONMENT = os.environ | {"PYTHONPATH": KEY_FOLDER, "ROLLMESH_ENGINE_KEY": "-the-key"}


@pytest.mark.parametrize(
    "fields",
    [
        {"api_key": "mine", "engine_args": ["--seed", "1"]},
        {"engine_args": ["--api-key", "mine", "another", "--seed", "1"]},
        {"engine_args": ["--seed", "1", "--api_key=mine"]},
    ],
)
def test_the_users_key_is_used_and_kept_off_the_command_line(fields):
    config = VllmConfig(model_name="m", launch=True, **fields)
    assert engine_key(config).get_secret_value() == "mine"
    assert without_key(config.engine_args) == ["--seed", "1"]


def test_otherwise_each_gets_a_new_one_that_logs_do_not_show():
    first, second = (engine_key(VllmConfig(model_name="m", launch=True)).get_secret_value() for _ in range(2))
    assert first != second
    assert Scrubber()(f"api_key='{first}'") == "api_key='***'"


def test_sglang_gets_a_key_that_the_process_list_does_not_show(project):
    project.write(
        "engine.py", "import sys\nprint(__name__, sys.argv[1:], 'the-key' in open('/proc/self/cmdline').read())"
    )
    said = subprocess.check_output([sys.executable, *SGLang.locked(["-m", "engine", "-v"])], env=ENVIRONMENT, text=True)
    assert said == "__main__ ['-v', '--api-key=-the-key'] False\n"


def test_vllms_middleware_guards_every_route_but_health(project):
    project.write(
        "engine.py",
        """
        import pkgutil, sys, uvicorn
        from starlette.applications import Starlette

        app = Starlette()
        app.add_middleware(pkgutil.resolve_name(sys.argv[-1]))
        uvicorn.run(app, fd=0, lifespan="on", log_level="error")
        """,
    )
    with socket.create_server(("127.0.0.1", 0)) as sock:
        url = f"http://127.0.0.1:{sock.getsockname()[1]}"
        with subprocess.Popen([sys.executable, *Vllm.locked(["engine.py"])], env=ENVIRONMENT, stdin=sock) as process:
            try:
                tries = [("collective_rpc", ""), ("sleep", "wrong"), ("sleep", "-the-key"), ("health", "")]
                replies = [request(f"{url}/{path}", {}, {"Authorization": f"Bearer {key}"}) for path, key in tries]
            finally:
                process.kill()
    assert [reply.status for reply in replies] == [401, 401, 404, 404]
