"""A resources server as other systems' agents use it, and what every server does."""

from concurrent.futures import ThreadPoolExecutor

import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.project import CALL_WEATHER, gauge, mesh, request, wait_for

ROW = {"responses_create_params": {"input": "a"}, "initial_count": 3, "expected_count": 5}
SILENT = {"response": {"output": []}}
USED_A_TOOL = {"response": {"output": [{"type": "function_call", "name": "increment_counter"}]}}
LOGGED = """
    import asyncio, pathlib
    from ng_core import Environment, tool

    class Logged(Environment):
        @tool
        def buggy(self): raise ValueError("first cause")
        @tool
        def odd(self): return {"raw": b"a\\xff", "limit": float("inf"), "none": None}
        @tool
        async def cancelled(self): raise asyncio.CancelledError
        def setup(self):
            if not hasattr(self.task, "name"): raise OSError("no database")
        def verify(self, response): return 1
        def close(self): pathlib.Path(f"closed_{self.task.name}").touch()
"""


@pytest.fixture(scope="module")
def running(module_project):
    module_project.write("env.py", LOGGED)
    logged = {"resources_servers": {"mine": {"entrypoint": "env.py", "session_lease": 2}}}
    return module_project.start_mesh(mesh(resources={"example_counter": {}}, logged=logged), "+max_body_bytes=10000")


@pytest.fixture
def url(running):
    return running.url("env")


def seed(url, row=ROW):
    return {"Cookie": request(f"{url}/seed_session", row).headers["set-cookie"].partition(";")[0]}


def call_logged(running, tool, **task):
    return request(f"{running.url('logged')}/{tool}", {"task": task, "arguments": {}}, {"X-Rollout-Session": "new"})


def test_the_model_sees_bytes_and_infinity(running):
    assert call_logged(running, "odd", name="odd").text == r'{"raw":"a\\xff","limit":Infinity,"none":null}'


def test_a_tools_own_cancellation_is_named(running):
    error = call_logged(running, "cancelled", name="cancelled").json["error"]
    assert (error["type"], error["message"]) == ("environment_error", "cancelled raised CancelledError")


def test_a_failed_setup_is_the_one_cause_in_the_log(running):
    url, headers = running.url("logged"), {"X-Rollout-Session": "new", "X-Rollout-Id": "run.setup"}
    assert "no database" in request(f"{url}/odd", {"task": {}, "arguments": {}}, headers).text
    request(f"{url}/close_session", {}, headers)
    wait_for(lambda: "no database" in running.output)
    assert "close failed" not in running.output


def test_head_and_an_offer_of_http2(url):
    assert request(f"{url}/health", method="HEAD").status == 200
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2-Settings": "AAMAAABkAAQCAAAAAAIAAAAA"}
    assert request(f"{url}/verify", ROW | SILENT | {"expected_count": 3}, offer).json["reward"] == 1


def test_tools_are_described_by_their_signatures(url):
    assert request(f"{url}/tools").json["tools"][1] == {
        "type": "function",
        "name": "increment_counter",
        "description": "Add `count` to the counter.",
        "parameters": {
            "type": "object",
            "properties": {"count": {"type": "integer"}},
            "required": ["count"],
            "additionalProperties": False,
        },
        "strict": False,
    }


def test_a_session_by_cookie_from_seed_to_verify(url):
    cookie, other = seed(url), seed(url)
    reply = request(f"{url}/increment_counter", {"count": 2}, cookie)
    assert reply.headers["set-cookie"].startswith(cookie["Cookie"])
    assert request(f"{url}/get_counter_value", {}, other).json == {"count": 3}
    assert request(f"{url}/verify", ROW | USED_A_TOOL, cookie).json == ROW | USED_A_TOOL | {
        "reward": 1,
        "final_count": 5,
    }
    assert [request(f"{url}/close_session", {}, other).status for _ in range(2)] == [200, 200]
    assert gauge(url, "sessions_open") == 0


def test_verify_alone_works_without_tool_calls(url):
    assert request(f"{url}/verify", ROW | {"expected_count": 3} | SILENT).json["reward"] == 1


@pytest.mark.parametrize(
    ("headers", "response"),
    [
        ({"Cookie": "ng_session_env=gone"}, SILENT),
        ({"X-Rollout-Id": "gone", "X-Rollout-Session": "open"}, SILENT),
        ({}, USED_A_TOOL),
    ],
)
def test_a_fresh_session_is_never_scored_in_place_of_a_lost_one(url, headers, response):
    reply = request(f"{url}/verify", ROW | response, headers)
    assert (reply.status, reply.json["error"]["type"], reply.json["error"]["retryable"]) == (410, "state_lost", True)


def test_a_bug_in_a_tool_fails_the_rollout_even_if_its_agent_goes_on(running, module_project):
    url = running.url("logged")
    cookie = seed(url, {"name": "bug"})
    assert request(f"{url}/buggy", {}, cookie).status == 500
    assert "first cause" in request(f"{url}/verify", SILENT, cookie).json["error"]["message"]
    wait_for((module_project.folder / "closed_bug").exists)


def test_an_abandoned_session_is_closed_when_its_lease_ends(running, module_project):
    cookie = seed(running.url("logged"), {"name": "abandoned"})
    wait_for((module_project.folder / "closed_abandoned").exists)
    assert request(f"{running.url('logged')}/verify", SILENT, cookie).status == 410


@pytest.mark.parametrize(
    ("body", "status", "message"),
    [
        (b"{oops", 400, "not valid JSON"),
        (b"[]", 400, "JSON object"),
        (b'{"a":' + b"[" * 101 + b"]" * 101 + b"}", 400, "nested more than 100"),
        (b'{"a":' + b"[" * 9000, 400, "nested"),
        (b'{"response": {"output": 1}}', 400, "response.output"),
        (b" " * 10001, 413, "max_body_bytes"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_bad_bodies(url, body, status, message):
    reply = request(f"{url}/verify", body)
    assert (reply.status, reply.json["error"]["server"]) == (status, "env")
    assert message in reply.json["error"]["message"]


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Host": "pages.example"}, 403),
        ({"Origin": "https://pages.example"}, 403),
        ({"Origin": "http://localhost:8"}, 403),
    ],
)
def test_on_loopback_a_foreign_host_or_origin_is_refused(url, headers, status):
    assert request(f"{url}/tools", headers=headers).status == status


@pytest.mark.parametrize(
    ("key", "route"), [("env", "/increment_counter"), ("model", "/v1/responses"), ("agent", "/run")]
)
def test_every_server_has_health_metrics_and_docs(running, key, route):
    url = running.url(key)
    assert request(f"{url}/health").json == {"status": "ok"}
    assert "ng_requests" in {family.name for family in text_string_to_metric_families(request(f"{url}/metrics").text)}
    assert "swagger" in request(f"{url}/docs").text
    assert request(f"{url}/openapi.json").json["paths"][route]["post"]["requestBody"]


def test_a_full_server_refuses_quickly_and_our_client_waits_without_using_attempts(project):
    model = {"mock_model": {"replies": [CALL_WEATHER, "Cold."], "delay": 0.3, "max_concurrent": 2, "max_queued": 1}}
    running = project.start_mesh(mesh(model))
    url = f"{running.url('model')}/v1/responses"
    with ThreadPoolExecutor(8) as pool:
        replies = list(pool.map(lambda _: request(url, {"input": "a"}), range(8)))
    assert {(reply.status, reply.headers["retry-after"]) for reply in replies} == {(200, None), (429, "1")}
    project.prompts(8)
    project.collect("+max_attempts=1", via=running)
    project.assert_each_scored_once(8)
