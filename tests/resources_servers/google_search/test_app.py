import json

import pytest

from tests.support.project import mesh

SHIPPED = "resources_servers/google_search/configs/google_search.yaml"
POLICY = "responses_api_models/openai_model/configs/openai_model.yaml"
KEY = "tvly-0123456789abcdef"


def calls(*pairs):
    arguments = {"search": "query", "browse": "url"}
    return {"tool_calls": [{"name": name, "arguments": {arguments[name]: value}} for name, value in pairs]}


def tool_results(record):
    return [json.loads(item["output"]) for item in record["response"]["output"] if "output" in item]


def test_the_shipped_config_on_its_example_tasks(project, upstream):
    steps = calls(
        ("search", "when was the lighthouse first lit?"),
        ("browse", "local://lighthouse.md"),
        ("search", "volcano"),
        ("search", "x" * 401),
        ("browse", "local://../example.jsonl"),
        ("browse", upstream.origin),
    )
    model = {"responses_api_models": {"mock_model": {"replies": [steps, r"Not \boxed{A} but \boxed{B}."]}}}
    project.write("mesh.yaml", {"config_paths": [SHIPPED], "policy_model": model})
    tasks = "+input_jsonl_fpath=resources_servers/google_search/data/example.jsonl"
    allowed = "+google_search.allowed_networks=[127.0.0.1]"
    project.run("ng_collect_rollouts", "+config_paths=[mesh.yaml]", tasks, allowed, "+output_jsonl_fpath=out.jsonl")

    records = project.records()
    assert [(record["reward"], record["parsed_option"]) for record in records] == [(r, "B") for r in (1, 0, 0, 0, 1)]
    found, page, nothing, huge, outside, web = tool_results(records[0])
    assert found["search_results"].startswith("The Corrin Point lighthouse\nlocal://lighthouse.md\n")
    assert "1871" in page["page_content"]
    assert nothing == {"search_results": "No results."}
    assert "400 characters" in huge["error"]
    assert outside == web == {"error": "there is no such document, and browsing the web is off"}
    assert upstream.seen == []


def test_a_hosted_provider_and_its_failures(project, upstream):
    def behave(seen):
        if seen.path == "/page":
            return 200, b"<p>High at six.</p>", {"Content-Type": "text/html"}
        if seen.body["query"] == "outage":
            return 500, {"detail": {"error": seen.headers["authorization"]}}, {}
        return 200, {"results": [{"url": page, "title": "Tides", "content": "High\nat"}]}, {}

    upstream.behave, page = behave, f"{upstream.origin}/page"
    model = {
        "replies": [calls(("search", "tides"), ("browse", page)), "It is A."],
        "scripts": [{"when": "outage", "replies": [calls(("search", "outage")), r"\boxed{A}"]}],
    }
    fields = {"provider": "tavily", "tavily_base_url": upstream.origin, "allowed_networks": ["127.0.0.1"]}
    project.write("mesh.yaml", mesh({"mock_model": model}, {"google_search": fields}))
    project.write("env.yaml", {"tavily_api_key": KEY})
    rows = [("fine", " a"), ("outage", "A"), ("bad gold", "Paris")]
    project.write("in.jsonl", [{"prompt": prompt, "expected_answer": gold} for prompt, gold in rows])
    command = project.collect("+max_attempts=1", status=1)

    [record] = project.records()
    assert (record["reward"], record["parsed_option"]) == (0, None)
    assert tool_results(record) == [{"search_results": f"Tides\n{page}\nHigh at"}, {"page_content": "High at six."}]
    assert [failure["error"]["type"] for failure in project.failures()] == ["upstream_unavailable", "invalid_task"]
    assert upstream.seen[0].headers["authorization"] == f"Bearer {KEY}"
    assert KEY not in command.output + "".join(file.read_text() for file in project.folder.glob("out*.json*"))


@pytest.mark.parametrize(
    ("variables", "arguments", "told"),
    [
        ({}, [], None),
        ({}, [f"+search.google_api_key={KEY}"], "closes on 2027-01-01"),
        ({"google_cx": 12345}, [], "closes on 2027-01-01"),
        ({"google_api_key": KEY}, ["+search.provider=local"], None),
        ({}, ["+search.provider=searxng"], "searxng needs searxng_url"),
        ({}, [f"+search.tavily_api_key={KEY}"], "until provider is set to tavily"),
    ],
)
def test_config(project, variables, arguments, told):
    policy = {"policy_base_url": "http://127.0.0.1:1/v1", "policy_api_key": "unused", "policy_model_name": "m"}
    project.write("env.yaml", policy | variables)
    paths = f"+config_paths=[{POLICY},configs/base/servers/search.yaml]"
    command = project.run("ng_dump_config", paths, *arguments, status=2 if told else 0)
    assert told in command.stderr if told else command.stderr == ""
    assert KEY not in command.output
