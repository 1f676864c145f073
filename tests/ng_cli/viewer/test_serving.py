"""ng_view as a command and as a server, and the head server's side of the mesh page."""

import os

from tests.support.browser import failed, scored, start_viewer
from tests.support.project import free_port, mesh, request, wait_for


def test_the_terminal_gets_text(project):
    project.write("lr=1.jsonl", [scored(0, 0.5)])
    project.write("lr=1_failures.jsonl", [failed(1, message="<script>\x1b[2J\x1b]0;owned\x07\u202eé")])
    project.env["PYTHONIOENCODING"] = "ascii"
    viewer = start_viewer(project, "lr=1.jsonl")
    wait_for(lambda: "first failure" in viewer.stdout)
    viewer.process.terminate()
    assert "lr=1.jsonl: 1 scored, 1 failed, mean reward 0.5" in viewer.ends_with(0).stdout
    assert r"<script>\x1b[2J\x1b]0;owned\x07\u202e\xe9" in viewer.stdout
    assert r"\x1b[2J.jsonl does not exist" in project.run("ng_view", "\x1b[2J.jsonl", status=2).stderr
    assert "runs/lr=2/out.jsonl does not exist" in project.run("ng_view", "runs/lr=2/out.jsonl", status=2).stderr
    assert "Name a rollouts file" in project.run("ng_view", f"+head_server.port={free_port()}", status=2).stderr


def test_only_the_page_and_the_runs_videos_are_served(project, tmp_path_factory):
    (outside := tmp_path_factory.mktemp("outside") / "private.mp4").write_text("private")
    project.write("notes.txt", "private")
    project.write("results/clip.mp4", "frames")
    os.symlink(outside, "results/link.mp4")
    videos = ["clip.mp4", "results/clip.mp4", str(outside), "link.mp4", "notes.txt", "\0.mp4", None]
    project.write("results/out.jsonl", [scored(n, video=video) for n, video in enumerate(videos)])
    url = start_viewer(project, "results/out.jsonl", "+default_host=0.0.0.0").address
    wait_for(lambda: request(f"{url}/api/runs").json[0]["read"] == 1)
    assert url.startswith("http://127.0.0.1:")
    replies = [request(f"{url}/api/video?id=out.jsonl:{line}") for line in range(1, len(videos) + 1)]
    assert [reply.status for reply in replies] == [200, 200, 404, 404, 404, 404, 404]
    assert (replies[0].text, replies[0].headers["content-type"]) == ("frames", "video/mp4")
    assert "default-src 'none'; script-src 'self';" in request(f"{url}/").headers["content-security-policy"]
    assert "plotly.js" in request(f"{url}/static/plotly.min.js").text[:100]
    for path in ("static/../run.py", "static/..%2Frun.py", "static/none.js", "api/compare?b=b", "api/rollout?id=x"):
        assert request(f"{url}/{path}").status == 404
    assert "page" in request(f"{url}/api/rollouts?page=0").json["error"]["message"]
    for headers in ({"Host": "example.com"}, {"Origin": "https://example.com"}):
        assert request(f"{url}/api/rollouts", headers=headers).status == 403


def test_a_mesh_with_a_token_is_watched_through_ng_view(project):
    project.env["NG_MESH_TOKEN"] = "a-token-for-this-test"
    running = project.start_mesh(mesh(), "+default_host=0.0.0.0")
    assert [request(running.head + path).status for path in ("/", "/static/mesh.js", "/mesh_state")] == [401] * 3
    project.prompts(2)
    project.collect(via=running)
    url = start_viewer(project, f"+head_server.url={running.head}").address
    assert "Live mesh" in request(f"{url}/").text

    def calls():
        servers = request(f"{url}/mesh_state").json["servers"]
        return {server["name"]: sum(route["calls"] for route in server["routes"]) for server in servers}

    wait_for(lambda: calls() == {"model": 4, "env": 4, "agent": 2})
    timings = project.records()[0]["_ng_timings"]
    assert timings["waited"].keys() == {"model", "env", "env/verify"}
    assert 0 < sum(timings["waited"].values()) <= timings["seconds"]
