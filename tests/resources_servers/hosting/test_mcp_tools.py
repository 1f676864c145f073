"""Tools from real MCP servers, over stdio and HTTP."""

import json
import socket
import sys

import psutil
import pytest

from ng_core.pictures import decode
from tests.support.project import free_port, mesh, request, wait_for

SERVER = """
    import os, sys
    from mcp.server.mcpserver import Audio, Image, MCPServer
    from mcp.server.mcpserver.exceptions import ToolError

    server, name = MCPServer("test"), os.environ.get("NAME", "web")

    @server.tool(name=f"{name}_pid")
    def pid(action: str = "") -> int:
        '''Which process this is.'''
        if action == "refuse":
            raise ToolError("not today")
        if action == "die":
            os._exit(1)
        return os.getpid()

    total = 0

    @server.tool()
    def add(amount: int) -> str:
        global total
        total += amount
        return f"<answer>{total}</answer>"

    @server.tool()
    def screenshot() -> Image:
        from ng_core.pictures import Picture, bytes_in
        import PIL.Image

        return Image(data=bytes_in(Picture(PIL.Image.new("RGB", (3, 2))).url), format="png")

    @server.tool()
    def recording() -> Audio:
        return Audio(data=b"sound", format="wav")

    @server.tool()
    def hidden() -> int:
        return 0

    server.run("streamable-http", port=int(sys.argv[1])) if sys.argv[1:] else server.run()
"""


def listens(port):
    with socket.socket() as sock:
        return sock.connect_ex(("127.0.0.1", port)) == 0


def over_stdio(name, **fields):
    return {"command": sys.executable, "args": ["server.py"], "env": {"NAME": name}, "tools": [f"{name}_pid"], **fields}


@pytest.fixture(scope="module")
def running(module_project):
    module_project.write("server.py", SERVER)
    module_project.start("python", "server.py", str(port := free_port()))
    wait_for(lambda: listens(port))
    servers = {"one": over_stdio("shared", per_rollout=False), "two": over_stdio("private")}
    servers["web"] = {"url": f"http://127.0.0.1:{port}/mcp", "tools": ["web_pid", "screenshot", "recording"]}
    calls = {name: {"name": f"{name}_pid"} for name in ("shared", "private", "web")}
    calls |= {action: {"name": "shared_pid", "arguments": {"action": action}} for action in ("refuse", "die")}
    calls["listen"] = {"name": "recording"}
    calls["wrong"] = {"name": "web_pid", "arguments": {"action": 3}}
    scripts = [{"when": when, "replies": [{"tool_calls": [call] * 2}, "Done."]} for when, call in calls.items()]
    resources = {"example_simple_weather": {"mcp_servers": servers}}
    return module_project.start_mesh(mesh({"mock_model": {"scripts": scripts}}, resources))


def results(running, prompt):
    reply = request(f"{running.url('agent')}/run", {"responses_create_params": {"input": prompt}}).json
    return reply.get("error") or [json.loads(i["output"]) for i in reply["response"]["output"] if "output" in i]


def test_the_chosen_tools_stand_beside_the_environments_own(running):
    tools = request(f"{running.url('env')}/tools").json["tools"]
    expected = ["get_weather", "shared_pid", "private_pid", "web_pid", "screenshot", "recording"]
    assert [tool["name"] for tool in tools] == expected
    assert (tools[3]["description"], list(tools[3]["parameters"]["properties"])) == (
        "Which process this is.",
        ["action"],
    )
    assert len(set(results(running, "web") + results(running, "web"))) == 1


def test_a_server_for_each_rollout_ends_with_it(running):
    first, second = results(running, "private"), results(running, "private")
    assert first[0] == first[1] != second[0]
    wait_for(lambda: not any(map(psutil.pid_exists, first + second)))


def test_a_rollout_whose_server_dies_between_two_calls_gets_no_fresh_one(running):
    def call():
        return request(f"{running.url('env')}/private_pid", {}, {"X-Rollout-Id": "one-rollout"}).json

    psutil.Process(pid := call()).kill()
    wait_for(lambda: not psutil.pid_exists(pid))
    assert call()["error"]["retryable"]


def test_equal_rollouts_on_a_server_that_keeps_a_total_score_alike(project):
    project.write("server.py", SERVER)
    replies = [{"tool_calls": [{"name": "add", "arguments": {"amount": 2}}]}] * 2 + [{"echo": True}]
    servers = {"sums": {"command": "python", "args": ["server.py"]}}
    project.write("mesh.yaml", mesh({"mock_model": {"replies": replies}}, {"exact_answer": {"mcp_servers": servers}}))
    project.prompts(1, answer=4)
    project.collect("+num_repeats=4")
    project.assert_each_scored_once(1, repeats=4)


def test_a_picture_is_passed_on(running):
    [part] = request(f"{running.url('env')}/screenshot", {}).json
    assert decode(part["image_url"]).size == (3, 2)


def test_a_result_that_the_model_cannot_be_shown_is_a_failure(running):
    error = results(running, "listen")
    assert (error["type"], error["retryable"]) == ("mcp_error", False)
    assert "'recording' gave a result of type audio" in error["message"]


def test_the_models_mistakes_go_back_to_it(running):
    assert "not today" in results(running, "refuse")[0]["error"]
    assert "bad arguments for web_pid" in results(running, "wrong")[0]["error"]


def test_a_server_that_dies_is_a_passing_failure_and_is_started_again(running):
    before, error = results(running, "shared"), results(running, "die")
    assert (error["type"], error["retryable"]) == ("mcp_error", True)
    assert results(running, "shared")[0] not in before


def test_a_server_that_cannot_start_is_named(project):
    project.write("mesh.yaml", mesh(resources={"exact_answer": {"mcp_servers": {"mine": {"command": "./gone"}}}}))
    project.prompts(1)
    assert "mcp_servers.mine (./gone)" in project.collect(status=2).output
