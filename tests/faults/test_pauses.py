"""Time that the model spends paused for weights is not the episode's."""

import re
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.project import request, wait_for
from tests.support.tracing import push

pytestmark = pytest.mark.faults
WAITING = """
    import time

    def forever(task, base_url):
        time.sleep(600)
"""


def test_an_agents_timeout_stands_still_while_the_model_is_paused(project, upstream, guesser):
    project.write("waiting.py", WAITING)
    fields = {"model_server": "model", "timeout": 0.2}
    config = {
        "model": {"responses_api_models": {"transformers_model": {"model_name": str(guesser)}}},
        "mine": {"responses_api_agents": {"python_agent": fields | {"function": "waiting.py:forever"}}},
        "far": {"responses_api_agents": {"remote_agent": fields | {"endpoints": [upstream.origin]}}},
    }
    upstream.behave = lambda seen: time.sleep(600)
    running = project.start_mesh(config)
    model = running.url("model")

    def renewals():
        found = re.search(r'route="/rollouts/{id}",status="200"} (\d+)', request(f"{model}/metrics").text)
        return int(found[1]) if found else 0

    for version, key in enumerate(("mine", "far"), 1):
        request(f"{model}/weights/release", {})
        with ThreadPoolExecutor() as pool:
            goal = renewals() + 6
            rollout = pool.submit(request, f"{running.url(key)}/run", {"responses_create_params": {"input": "a"}})
            # The agent asks the model each time that its timeout would have ended.
            wait_for(lambda: renewals() > goal or rollout.done())  # noqa: B023
            assert not rollout.done()
            push(model, guesser, version)
            assert rollout.result().json["error"]["type"] == "timeout"
