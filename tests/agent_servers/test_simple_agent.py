"""The tool loop, and whose fault each outcome is."""

import json

import pytest

from tests.support.project import CALL_WEATHER, gauge, mesh, request, wait_for
from tests.support.upstream import error

ENVIRONMENT = """
    import time
    from pydantic import BaseModel
    from ng_core import Environment, ToolError, Verdict, tool

    class Task(BaseModel):
        target: int

    class Notes(Environment[Task]):
        notes: list[int] = []

        @tool
        def note(self, amount: int) -> int:
            '''Write a number down.'''
            if amount < 0:
                raise ToolError("no debts")
            self.notes.append(amount)
            return sum(self.notes)

        @tool
        def buggy(self): return {}["key"]

        @tool
        def slow(self): time.sleep(60)

        def verify(self, response):
            return Verdict(reward=sum(self.notes) == self.task.target, notes=self.notes)
"""


def calls(*pairs):
    return {"tool_calls": [{"name": name, "arguments": arguments} for name, arguments in pairs]}


MISTAKES = [
    ("note", {"amount": "many"}),
    ("note", {"amount": -1}),
    ("note", "{broken"),
    ("note", "[1]"),
    ("note", '{"amount": ' + "[" * 200 + "]" * 200 + "}"),
    ("missing", {}),
    ("verify", {}),
    ("../close_session", {}),
    ("note", {"amount": 10**2000}),
]
SCRIPTS = {
    "twice": [calls(("note", {"amount": 1}), ("note", {"amount": 2})), "Done."],
    "mistakes": [calls(*MISTAKES), calls(("note", {"amount": 3})), "Done."],
    "forever": [calls(("note", {"amount": 1}))],
    "bug": [calls(("buggy", {})), "Done."],
    "slow": [calls(("slow", {})), "Done."],
    "talk": ["one two three four"],
}


@pytest.fixture(scope="module")
def running(module_project):
    module_project.write("env.py", ENVIRONMENT)
    model = {"mock_model": {"scripts": [{"when": when, "replies": replies} for when, replies in SCRIPTS.items()]}}
    resources = {"notes": {"entrypoint": "env.py", "timeout": 2, "replicas": 2}}
    return module_project.start_mesh(mesh(model, resources, {"max_steps": 3}))


def run(running, script, row=None, **params):
    body = {"responses_create_params": {"input": script, **params}} | (row or {"target": 3})
    return request(f"{running.url('agent')}/run", body)


def results(reply):
    return [json.loads(item["output"]) for item in reply.json["response"]["output"] if "output" in item]


def test_each_rollout_has_its_own_state_on_whichever_replica(running):
    replies = [run(running, "twice") for _ in range(16)]
    assert all((r.json["reward"], r.json["notes"], results(r)) == (1, [1, 2], [1, 3]) for r in replies)
    for replica in (0, 1):
        assert 'route="/verify",status="200"' in request(f"{running.instance('env', replica)['url']}/metrics").text


def test_the_models_mistakes_go_back_to_it(running):
    reply = run(running, "mistakes")
    *mistakes, last = results(reply)
    expected = ["amount", "no debts", "not valid JSON", "JSON object", "nested", *["unknown tool"] * 3, "too large"]
    assert [text in mistake["error"] for text, mistake in zip(expected, mistakes, strict=True)] == [True] * 9
    assert (last, reply.json["reward"], reply.json["termination"]) == (3, 1, "completed")


def test_the_rows_tools_replace_the_environments_but_never_open_a_route(running):
    declared = [{"type": "function", "name": name} for name in ("verify", "close_session")]
    reply = run(running, "mistakes", tools=declared)
    assert all("unknown tool" in result["error"] for result in results(reply))
    assert reply.json["reward"] == 0


def test_a_declared_tool_that_the_environment_lacks_is_a_failure(running):
    reply = run(running, "talk", tools=[{"type": "function", "name": "missing"}])
    assert "no tool 'missing'" in reply.json["error"]["message"]


def test_the_last_step_and_a_cut_reply_end_an_episode_that_is_scored(running):
    forever, cut = run(running, "forever").json, run(running, "talk", max_output_tokens=2).json
    assert (forever["termination"], forever["reward"], forever["response"]["usage"]["output_tokens"]) == (
        "max_steps",
        1,
        3,
    )
    assert (cut["termination"], cut["reward"]) == ("max_output_tokens", 0)


@pytest.mark.parametrize(
    ("script", "row", "kind", "message"),
    [
        ("bug", None, "environment_error", "buggy raised KeyError: 'key'"),
        ("slow", None, "timeout", "slow ran past its timeout of 2 s"),
        ("talk", {"goal": 3}, "invalid_task", "the row is no valid task: target: Field required"),
    ],
)
def test_a_fault_is_a_failure_with_its_first_cause(running, script, row, kind, message):
    reply = run(running, script, row).json
    assert reply["error"] == {"type": kind, "message": message, "server": "env", "retryable": False}
    assert "reward" not in reply
    wait_for(lambda: not any(gauge(running.instance("env", n)["url"], "sessions_open") for n in (0, 1)))


def test_a_live_rollout_renews_its_lease(project):
    add = calls(("increment_counter", {"count": 1}))
    running = project.start_mesh(
        mesh({"mock_model": {"replies": [add, "Done."], "delay": 3}}, {"example_counter": {"session_lease": 2}})
    )
    assert run(running, "go", {"expected_count": 1}).json["reward"] == 1


def test_a_proxys_one_404_does_not_make_our_server_foreign(project, upstream):
    ours = project.start_mesh({"env": {"resources_servers": {"example_simple_weather": {}}}}).url("env")

    def relay(seen):
        if seen.number == 1:
            return error(404)
        headers = {name: value for name, value in seen.headers.items() if name.startswith("x-rollout")}
        reply = request(ours + seen.path, None if seen.path == "/tools" else seen.body, headers)
        return reply.status, reply.text.encode(), {}

    upstream.behave = relay
    project.write("mesh.yaml", mesh(resources={"theirs": {"url": upstream.origin}}))
    project.prompts(4)
    project.collect()
    project.assert_each_scored_once(4)
    assert [seen.path for seen in upstream.seen].count("/tools") == 2


def test_a_tools_reply_over_the_limit_is_named(project, upstream):
    upstream.behave = lambda seen: (
        {"/tools": error(404), "/get_weather": (200, b"a" * 15000, {})}.get(seen.path) or (200, {}, {})
    )
    project.write("mesh.yaml", mesh(resources={"theirs": {"url": upstream.origin}}, max_body_bytes=10000))
    project.prompts(1, tools=[{"type": "function", "name": "get_weather"}])
    project.collect(status=1)
    assert "the tool get_weather is over 10000 bytes" in project.failures()[0]["error"]["message"]


def test_a_foreign_resources_server(project, upstream):
    """The replies follow NeMo Gym 0.7.0: no /tools, a cookie for the session, and a flag on what is no score."""

    def behave(seen):
        if seen.path == "/seed_session":
            return 200, {}, {"Set-Cookie": f"session={seen.body['n']}; path=/; httponly"}
        if seen.path == "/get_weather":
            return (
                (422, {"detail": "bad city"}, {})
                if seen.headers["cookie"] == "session=1"
                else (200, {"sky": "grey"}, {})
            )
        if seen.path == "/verify":
            masked = {"mask_sample": True, "failure_reason": "judge down"} if seen.body["n"] == 2 else {}
            return 200, seen.body | {"reward": 0, "cookie": seen.headers["cookie"], **masked}, {}
        return error(405)

    upstream.behave = behave
    project.env["NG_MESH_TOKEN"] = "the-mesh-token"
    model = {"mock_model": {"replies": [CALL_WEATHER, {"echo": True}]}}
    project.write("mesh.yaml", mesh(model, {"theirs": {"url": upstream.origin, "token": "its-own-token"}}))
    project.prompts(3, tools=[{"type": "function", "name": "get_weather"}])
    project.collect(status=1)
    fine, refused = project.records()
    assert (fine["cookie"], refused["cookie"]) == ("session=0", "session=1")
    assert "grey" in fine["response"]["output"][1]["output"]
    assert "bad city" in refused["response"]["output"][1]["output"]
    assert [failure["error"]["message"] for failure in project.failures()] == ["judge down"]
    assert {seen.headers["authorization"] for seen in upstream.seen} == {"Bearer its-own-token"}


READER = """
    from pydantic import BaseModel
    from ng_core import Environment, tool

    class Task(BaseModel):
        responses_create_params: dict = {}

    class Reader(Environment[Task]):
        @tool
        def look(self) -> str:
            return "nothing"

        def verify(self, response):
            return "task 0" in str(self.task)
"""


@pytest.mark.parametrize("replies", [["Done."], [{"tool_calls": [{"name": "look"}]}, "Done."]], ids=["verify", "tool"])
def test_a_task_that_reads_the_request_gets_it_even_if_it_did_not_before_a_restart(project, replies):
    project.write("env.py", READER.replace("responses_create_params", "other"))
    config = mesh({"mock_model": {"replies": replies}}, {"reader": {"entrypoint": "env.py"}})
    running = project.start_mesh(config, "+reload=true")
    assert request(f"{running.url('agent')}/run", {"responses_create_params": {"input": "task 0"}}).json["reward"] == 0
    first = running.instance("env")["pid"]
    project.write("env.py", READER)
    wait_for(lambda: (env := running.instance("env"))["pid"] != first and env["status"] == "ready")
    project.prompts(1)
    project.collect(via=running)
    project.assert_each_scored_once(1)
    assert project.records()[0]["responses_create_params"]["input"][0]["content"] == "task 0"
