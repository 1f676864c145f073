"""Requests that schemathesis draws from each server's own schema, valid and not: no 500, no traceback, no hang."""

import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st

from tests.faults.changes import EXAMPLES, ITEMS, MESSAGES, PARAMS, TOOL, changed, some
from tests.support.project import mesh, request, wait_for
from tests.support.training import write_task

pytestmark = pytest.mark.faults
WIRED = {"model_server": "model", "resources_server": "env"}
# Each is started and fuzzed, beside the `model`, `env` and `agent` of a plain mesh and its head server.
SERVERS = {
    "counter": {"resources_servers": {"example_counter": {}}},
    "choices": {"resources_servers": {"mcqa": {}}},
    "solvers": {"responses_api_agents": {"solver_judge": WIRED}},
    "router": {"responses_api_agents": {"multi_task_agent": {}}},
}
CHAT = {"messages": MESSAGES, "tools": [{"type": "function", "function": TOOL}], "tool_choice": "auto", "n": 1}
CHAT |= {"max_tokens": 3, "response_format": {"type": "text"}, "stop": ["z"], "seed": 1}
ROW = {"responses_create_params": PARAMS, "agent_ref": {"name": "agent"}, "expected_answer": "A", "colour": "red"}
ROW |= {"options": [{"A": "red"}, {"B": "blue"}], "target": 1}
VALID = {
    "/v1/responses": PARAMS,
    "/v1/chat/completions": CHAT | {"stream": True, "stream_options": {"include_usage": True}},
    "/v1/completions": {"prompt": [3, 7], "max_tokens": 3, "logprobs": 1, "stream": False},
    "/v1/model_response": {"messages": MESSAGES, "max_tokens": 3, "extra_params": {"tools": CHAT["tools"]}},
    "/run": ROW,
    "/verify": ROW | {"response": {"output": ITEMS[2:3]}},
}
USAGE = {"prompt_tokens": 1, "completion_tokens": 1, "input_tokens": 1, "output_tokens": 1}
USAGE |= {"prompt_tokens_details": {"cached_tokens": 1}, "input_tokens_details": {"cached_tokens": 1}}
LOGPROBS = {"content": [{"token": "a", "logprob": -1, "top_logprobs": []}]}
CHOICE = {"index": 0, "message": MESSAGES[1] | {"content": "a"}, "finish_reason": "stop", "logprobs": LOGPROBS}
REPLIES = {
    "/v1/responses": {"id": "1", "created_at": 0, "status": "completed", "output": ITEMS[1:4], "usage": USAGE},
    "/v1/chat/completions": {"id": "1", "model": "m", "created": 0, "choices": [CHOICE], "usage": USAGE},
    "/v1/completions": {"id": "1", "choices": [{"index": 0, "text": "a", "finish_reason": "stop"}], "usage": USAGE},
}


def answers(url, operation, folder):
    """Each request to one route, with its reply's status and text."""
    from schemathesis import GenerationMode

    modes, cases = list(GenerationMode) if operation.body else [GenerationMode.POSITIVE], []

    @settings(max_examples=EXAMPLES, derandomize=True, phases=[Phase.generate], suppress_health_check=HealthCheck)
    @given(st.one_of([operation.as_strategy(mode) for mode in modes]))
    def draw(case):
        cases.append(case)

    draw()
    for case in cases:
        # The one field that names a file. URLs lead nowhere, because this network has no route.
        if isinstance(case.body, dict) and isinstance(case.body.get("path"), str):
            case.body["path"] = f"{folder}/_{case.body['path'].replace('/', '_')}"
        reply = case.call(base_url=url, timeout=60)
        yield (case.path_parameters, case.body), reply.status_code, reply.text
    for body in some(changed(VALID[operation.path])) if operation.path in VALID else ():
        reply = request(url + operation.path, body)
        yield body, reply.status, reply.text


def assert_unshaken(running, keys, folder):
    import schemathesis

    found = {}
    for key in keys:
        url, statuses = running.head if key == "head" else running.url(key), set()
        for operation in schemathesis.openapi.from_dict(request(f"{url}/openapi.json").json).get_all_operations():
            for sent, status, text in answers(url, operation.ok(), folder):
                statuses.add(status)
                # A stream, or a server further down, reports its 500 in the body.
                if status == 500 or '"internal_error"' in text:
                    found.setdefault(f"{key} {operation.ok().label}: {text[-200:]}", ascii(sent))
        assert 200 in statuses, key
    assert not found, "\n".join(f"{what}\n    {sent}" for what, sent in found.items())
    assert "Traceback" not in running.output
    assert "Warning: The 'alias'" not in running.output
    assert not any(instance["restarts"] for instance in request(f"{running.head}/server_instances").json)


def test_models_resources_agents_and_the_head(project, upstream):
    upstream.behave = lambda seen: (200, REPLIES[seen.path], {})
    config = mesh(**SERVERS, hosted={"responses_api_models": upstream.model(max_retries=0)})
    running = project.start_mesh(config, "+unreachable_timeout=0.01")
    assert_unshaken(running, [*config, "head"], project.folder)


def test_a_trainer_and_a_model_with_tokens(project, guesser):
    running = project.start_mesh(write_task(project, guesser, max_steps=10**6), "+unreachable_timeout=5")
    wait_for(lambda: request(f"{running.url('trainer')}/status").json["step"], 200)
    assert_unshaken(running, ["trainer", "model"], project.folder)


@pytest.mark.parametrize(("api", "route"), [("responses", "/v1/responses"), ("chat", "/v1/chat/completions")])
def test_an_upstreams_reply_with_any_one_part_changed(project, upstream, api, route):
    running = project.start_mesh(mesh(upstream.model(api=api, max_retries=0), agent={"max_steps": 2}))
    model, agent, found = running.url("model"), running.url("agent"), {}
    asked = [(f"{agent}/run", ROW), (f"{model}/v1/model_response", {"messages": MESSAGES})]
    asked += [(f"{model}/v1/responses", {"input": "a", "stream": True})]
    asked += [(f"{model}/v1/chat/completions", {"messages": MESSAGES, "stream": True})]
    for sent in some(changed(REPLIES[route])):
        upstream.behave = lambda seen, sent=sent: (200, sent, {})
        for url, body in asked:
            if '"internal_error"' in (text := request(url, body).text):
                found.setdefault(f"{url}: {text.rpartition('internal_error')[2][:99]}", ascii(sent))
    assert not found, "\n".join(f"{what}\n    {sent}" for what, sent in found.items())
    assert "Traceback" not in running.output
