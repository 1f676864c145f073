"""Every view, in Chromium."""

import base64
import json
import os
import re
import shutil
import signal

import numpy
import pytest

from agent_servers.embodied_agent.video import Video
from ng_core.pictures import picture_part
from tests.support.browser import column, expect, failed, scored, start_viewer
from tests.support.pictures import url_of
from tests.support.project import REPOSITORY, mesh
from tests.support.robots import corridor
from tests.support.training import start_training

pytestmark = pytest.mark.browser

HOSTILE = "<script>window.owned=1</script><img src=x onerror='window.owned=1'><a href=//x>\x1b[31m\u202e"
SPELT = HOSTILE.replace("\x1b", r"\x1b").replace("\u202e", r"\u202e")
TRAINED = REPOSITORY / "tests/trainer_server/format_1/run"
ENVIRONMENT = """
    import asyncio, os
    from ng_core import Environment, Verdict, tool

    class Weather(Environment):
        @tool
        async def get_weather(self, city: str):
            while os.path.exists("hold"):
                await asyncio.sleep(0.05)
            return {"forecast": f"Sleet in {city}"}

        def verify(self, response):
            if self.task.n == 5:
                raise RuntimeError("no gold answer")
            return Verdict(reward=self.task.n % 2, reason=f"because of {self.task.n}")
"""


def test_a_collected_run(project, page):
    project.write("env.py", ENVIRONMENT)
    project.write("mesh.yaml", mesh(resources={"weather": {"entrypoint": "env.py"}}))
    project.prompts(6)
    project.collect("+num_repeats=2", status=1)
    page.goto(start_viewer(project, "out.jsonl").address + "#sort=task")
    expect(page.locator("#summary")).to_contain_text("Mean reward0.4± 0.24, 0.333 to 0.5 with the failed")
    expect(page.locator("#summary")).to_contain_text("Scored102 failed")

    page.locator(".histogram .point").last.click(force=True)
    expect(column(page, 2)).to_have_text(["1"] * 4)
    page.locator("tbody tr").first.click()
    panel = page.locator("#panel")
    expect(panel.locator(".said")).to_have_text(["task 1", "get_weathercityOsloforecastSleet in Oslo", "Cold."])
    expect(panel.locator("section")).to_contain_text(["Verifierreasonbecause of 1", "Taskn1", "env/verify"])
    page.reload()
    expect(panel).to_contain_text("because of 1")
    page.get_by_role("link", name="All samples").click()
    expect(panel.locator("article .top a")).to_have_text(["Sample 0", "Sample 1"])
    page.go_back()
    page.get_by_label("Close").click()

    page.keyboard.press("x")
    page.get_by_title("environment_error").click()
    expect(page.locator("#pager")).to_have_text("2 rollouts")
    page.locator(".opens").first.click()
    expect(panel.locator(".fault")).to_contain_text("no gold answer")

    page.keyboard.press("x")
    page.get_by_role("link", name="Tasks", exact=True).click()
    expect(page.locator(".tile b")).to_have_text(["0", "2", "3", "1"])
    page.get_by_text("all pass").click()
    expect(column(page, 4)).to_have_text(["task 1", "task 3"])
    page.get_by_role("link", name="Run", exact=True).click()
    expect(page.locator("#content")).to_contain_text("simple_agent: model_server: model")
    expect(page.locator("#content table")).to_contain_text(["agent102", "model24", "no gold answer"])


def assert_five_steps_play_beside_their_rewards(page):
    """Each pays 1, and takes half a second."""
    expect(page.locator("#panel video")).to_have_js_property("duration", 3)
    chart = page.locator("#panel .earnings svg")
    chart.click(position={"x": 0.5 * chart.bounding_box()["width"], "y": 20})
    expect(page.locator("#panel figcaption")).to_have_text("Reward 1 · return 2 of 5")


def test_a_video_plays_beside_its_rewards(project, page):
    with Video(project.folder / "videos", fps=2) as video:
        video._write(video.path, numpy.zeros((6, 8, 8, 3), numpy.uint8))
    rewards = {"seconds": [0.5, 1, 1.5, 2, 2.5], "rewards": [1] * 5}
    project.write("out.jsonl", [scored(0, video=str(video.path), video_rewards=rewards)])
    page.goto(start_viewer(project, "out.jsonl").address + "#rollout=out.jsonl:1")
    assert_five_steps_play_beside_their_rewards(page)


@pytest.mark.slow
def test_a_training_runs_validations_are_filmed(project, page):
    agent = {"video_dir": "run/videos", "video_fps": 2}
    trainer = {"max_steps": 1, "group_size": 2, "validation_fpath": "held_out.jsonl"}
    corridor(project, model={"entrypoint": "networks.py:Obedient"}, agent=agent, trainer=trainer)
    project.write("held_out.jsonl", [{"prompt": "go right", "seed": 2}])
    start_training(project).ends_with(0)
    address = start_viewer(project, "run").address
    page.goto(address + "#rollout=validation_1.jsonl:1")
    assert_five_steps_play_beside_their_rewards(page)
    page.goto(address + "#rollout=step_1.jsonl:1&show=tokens")
    expect(page.locator("#panel")).to_contain_text("× 9 × 12 × 3], not saved")


def test_pictures_in_a_conversation(project, page):
    first, second, third = (picture_part(url_of(0, width)) for width in (8, 9, 10))
    row = scored(0, prompt=[first, picture_part("http://127.0.0.1:9/far.png"), {"type": "input_text", "text": "What?"}])
    row["response"]["output"][:0] = [
        {"type": "function_call", "name": "zoom", "arguments": "{}", "call_id": "1"},
        {"type": "function_call_output", "call_id": "1", "output": [{"type": "input_text", "text": "Here"}, second]},
        {"type": "message", "role": "user", "content": [third]},
    ]
    project.write("out.jsonl", [row])
    page.goto(start_viewer(project, "out.jsonl").address)
    expect(column(page, 3)).to_have_text(["What?"])
    page.locator("tbody tr").first.click()
    pictures = page.locator("#panel img")
    expect(pictures).to_have_count(3)
    for index, width in enumerate((8, 9, 10)):
        expect(pictures.nth(index)).to_have_js_property("naturalWidth", width)
    expect(page.locator("#panel")).to_contain_text("far.png")
    expect(page.locator("#panel")).not_to_contain_text("base64")


def test_the_keyboard_filters_and_themes(project, page):
    rows = [scored(n, n / 100, reply=f"reply {n}.", termination="max_steps" if n % 40 else "done") for n in range(120)]
    project.write("out.jsonl", [*rows, scored(120, agent_ref={"name": "other"})])
    page.emulate_media(color_scheme="dark")
    page.goto(start_viewer(project, "out.jsonl").address)
    pager, title, press = page.locator("#pager"), page.locator("#panel h2"), page.keyboard.press
    expect(pager).to_contain_text("1–50 of 121")
    press("n")
    expect(pager).to_contain_text("51–100 of 121")
    for key in ("j", "j", "Enter"):
        press(key)
    expect(title).to_have_text("Task 51, sample 0")
    for task in (50, 49):
        press("k")
        expect(title).to_have_text(f"Task {task}, sample 0")
    press("v")
    expect(page.locator("#panel .body")).to_contain_text('"_ng_task_index": 49')
    press("Escape")
    expect(page.locator(".opens:focus")).to_have_text("49 #0")

    press("/")
    page.keyboard.type("REPLY 11")
    expect(pager).to_have_text("11 rollouts")
    page.get_by_label("min reward").fill("1.175")
    press("Enter")
    expect(column(page, 2)).to_have_text(["1.18", "1.19"])
    press("x")
    page.get_by_title("done").click()
    for heading in ("Reward", "Reward ↑"):
        page.get_by_role("link", name=heading, exact=True).click()
    expect(column(page, 2)).to_have_text(["0.8", "0.4", "0"])
    press("x")
    page.get_by_title("other", exact=True).click()
    expect(column(page, 1)).to_have_text(["120 #0"])

    expect(page.locator("body")).to_have_css("background-color", "rgb(14, 16, 21)")
    press("d")
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", "rgb(246, 247, 249)")
    press("?")
    expect(page.locator("#help")).to_be_visible()


def test_a_file_that_is_being_written(project, page):
    path, second = project.write("out.jsonl", [scored(0)]), json.dumps(scored(1, 0)) + "\n"
    with path.open("a") as file:
        print(second[:40], end="", file=file, flush=True)
        viewer = start_viewer(project, "out.jsonl")
        page.goto(viewer.address)
        expect(page.locator("#status")).to_have_text("last line not whole")
        page.locator(".opens").click()
        print(second[40:], "broken", sep="", file=file)
    expect(column(page, 2)).to_have_text(["1", "0"])
    expect(page.locator("#problems")).to_contain_text("left out line 3")
    expect(page.locator("tr.open")).to_contain_text("question 0")
    page.may_log = "net::ERR_"
    viewer.process.terminate()
    expect(page.locator("#problems")).to_contain_text("does not answer")


def test_nearly_perfect_does_not_read_as_perfect(project, page):
    project.write("out.jsonl", [scored(0, 0.9996), scored(1, 1)])
    project.write("out_metrics.json", json.dumps({"scored": 2, "pass_at_k": {"1": 0.997, "2": 1}}))
    page.goto(start_viewer(project, "out.jsonl").address)
    expect(column(page, 2)).to_have_text(["0.9996", "1"])
    expect(page.locator("#summary")).to_contain_text("Mean reward0.9998± 2.0e-4pass@2100%pass@1 99%")


def test_two_runs(project, page):
    project.write("a.jsonl", [scored(0, 0, reply="Four."), scored(1, 1), scored(2, 0.5), scored(3)])
    project.write("b.jsonl", [scored(0, 1, reply="Five."), scored(1, 0.5), scored(2, 0.5)])
    page.goto(start_viewer(project, "a.jsonl", "b.jsonl").address)
    expect(column(page, 2)).to_have_text(["+1", "-0.5", "0"])
    expect(page.locator("#summary")).to_contain_text("1 of A's tasks and 0 of B's")
    expect(page.locator(".histogram .point")).to_have_count(3)
    page.locator("a.tile", has_text="better").click()
    expect(column(page, 2)).to_have_text(["+1"])
    page.locator(".opens").click()
    expect(page.locator("article .said")).to_have_text(["Four.", "Five."])
    page.locator("article a").last.click()
    expect(page.locator("#panel .where")).to_contain_text("b.jsonl:1")
    page.locator("a.run").last.click()
    expect(page.locator("#pager")).to_have_text("3 rollouts")


def test_a_training_run(project, page):
    shutil.copytree(TRAINED, "run")
    page.goto(start_viewer(project, "run").address)
    reward = page.locator(".curves .card").first
    expect(reward.locator("h2")).to_have_text("reward_mean0.25 held out0")
    expect(reward.locator(".point")).to_have_count(4)
    with open("run/metrics.jsonl", "a") as file:
        print(json.dumps({"step": 3, "reward_mean": 0.75}), file=file)
    expect(reward.locator(".point")).to_have_count(5)
    reward.locator(".point").first.click(force=True)
    expect(column(page, 1)).to_have_text(["step 1 · 21 #0"])
    page.locator(".opens").click()
    page.locator("#panel").get_by_role("link", name="Tokens", exact=True).click()
    expect(page.locator(".tokens .loss")).to_have_text(["blue", "<end>"])
    expect(page.locator(".tokens")).to_have_text("user say blue <end> assistant blue <end>")
    assert "log-prob -1.46" in page.locator(".tokens .loss").first.get_attribute("title")
    for folder in ("final", "checkpoints"):
        shutil.rmtree(f"run/{folder}")
    page.reload()
    expect(page.locator(".tokens .loss")).to_have_text(["11", "1"])


def test_hostile_text_stays_text_in_every_view(project, page):
    calls = [{"type": "function_call", "name": HOSTILE, "arguments": json.dumps({HOSTILE: HOSTILE}), "call_id": "1"}]
    calls += [
        {"type": "function_call_output", "output": HOSTILE, "call_id": "1"},
        {"role": HOSTILE, "content": HOSTILE},
    ]
    row = scored(0, prompt=HOSTILE, reply=HOSTILE, termination=HOSTILE, agent_ref={"name": HOSTILE}, video=HOSTILE)
    row["response"]["output"] += calls
    tokens = {"sequences": [{"ids": [1], "loss_mask": [1], "texts": [HOSTILE], "versions": [HOSTILE]}]}
    row |= {HOSTILE: HOSTILE, "episode": {"trajectories": [{"role": HOSTILE, "payload": tokens}]}}
    project.write("run/episodes/step_1.jsonl", [row | {"_ng_timings": {"seconds": 1, "waited": {HOSTILE: 1}}}])
    project.write("run/failures.jsonl", [failed(1, message=HOSTILE)])
    held_out = [scored(n, prompt=f"{HOSTILE}{n}", rewards={HOSTILE: 1}) for n in range(2)]
    project.write("run/episodes/validation_1.jsonl", [{"level": HOSTILE} | each for each in held_out])
    project.write("run/metrics.jsonl", [{"step": 1, HOSTILE: 1}, {"step": 1, "val_scored": 2}])
    project.write("run/run_config.yaml", HOSTILE + "\n")
    project.write("run/provenance.json", json.dumps({"command": HOSTILE, "git": {HOSTILE: HOSTILE}}))
    project.write("run/run.json", json.dumps({"parent": {"path": HOSTILE, "step": 0}}))
    project.write("run/reviews/audit/review.json", json.dumps({"kind": "audit", "title": HOSTILE}))
    swept = {"name": HOSTILE, "path": "run", "overrides": {HOSTILE: HOSTILE}, "status": "failed", "error": HOSTILE}
    project.write("sweep.json", json.dumps({"format_version": 1, "runs": [swept]}))
    url = start_viewer(project, "run", ".").address
    views = ["training", "compare&by=level", "tasks", "run", "runs", "reviews", "rollouts"]
    fragments = [*(f"view={view}" for view in views), "task=step_1//0"]
    fragments += ["rollout=failures.jsonl:1", "rollout=step_1.jsonl:1&show=tokens", "rollout=step_1.jsonl:1&q=<script>"]
    for fragment in fragments:
        page.goto(f"{url}/#{fragment}")
        expect(page.locator("[aria-busy]")).to_have_count(0)
        expect(page.locator("#content" if "view" in fragment else "#panel")).to_contain_text(SPELT)
        if "training" in fragment:
            expect(page.locator(".point")).to_have_count(4)
        assert not re.search("[\x1b\u202e]", page.evaluate("document.documentElement.outerHTML"))
        assert page.locator("body script, [onerror], a[href^='//']").count() == 0
    expect(page.locator("#panel mark").first).to_have_text("<script>")
    # Markup that did get in would not run either.
    page.may_log = "inline script"
    page.evaluate("document.body.append(Object.assign(document.createElement('script'), {text: 'window.owned=1'}))")
    assert page.evaluate("window.owned") is None


def test_rows_of_other_shapes(project, page):
    from PIL import Image

    Image.new("P", (12, 8)).save("clip.gif")
    header = json.dumps({"actions": {"dtype": "F32", "shape": [0, 4], "data_offsets": [0, 0]}}).encode()
    moves = {"type": "transitions", "arrays": base64.b64encode(len(header).to_bytes(8, "little") + header).decode()}
    call = {"id": "c", "function": {"name": "add", "arguments": "{broken"}}
    chat = [{"role": "assistant", "reasoning_content": "Sum.", "tool_calls": [call]}]
    chat += [{"role": "tool", "tool_call_id": "c", "content": "3"}]
    odd = [None, 1, "x", [], {"type": "reasoning", "summary": [{"text": "Hmm."}]}, {"role": "user", "content": [None]}]
    rows = {
        "metrics.success1": {"reward": 475, "metrics": {"success": 1}, "video": "clip.gif"},
        "ReasoningSum.Tooladd{broken3": {"messages": chat},
        "ReasoningHmm.": {"response": {"output": odd}, "responses_create_params": 5, "_ng_timings": [], "episode": 1},
        "answer123456789012345678901": {"answer": 123456789012345678901, "reward": "high", "agent_ref": []},
        "ratioNaN": {"ratio": float("nan"), "answer": 10**30},
        "solvers 10.5": scored(4, solvers=[scored(4, 0.5)]),
        "97,500 characters left": scored(5, reply="x" * 100_000),
        "F32 [0 × 4]": {"reward": 9, "episode": {"trajectories": [{"role": "env_0", "payload": moves}, None]}},
    }
    project.write("out.jsonl", list(rows.values()))
    page.goto(url := start_viewer(project, "out.jsonl").address)
    expect(page.locator("tbody tr")).to_have_count(len(rows))
    for line, text in enumerate(rows, 1):
        page.goto(f"{url}/#rollout=out.jsonl:{line}&show=tokens")
        expect(page.locator("#panel")).to_contain_text(text)
        if line == 1:
            expect(page.locator("#panel img")).to_have_js_property("naturalWidth", 12)
    page.may_log = "status of 404"
    page.goto(f"{url}/#rollout=out.jsonl:99")
    expect(page.locator("#panel")).to_contain_text("there is no rollout on line 99")


def test_the_live_mesh(project, page):
    project.write("env.py", ENVIRONMENT)
    running = project.start_mesh(mesh(resources={"weather": {"entrypoint": "env.py", "max_concurrent": 2}}))
    page.goto(running.head)
    verdict = page.locator("#verdict")
    expect(verdict).to_contain_text("No call is in flight")
    expect(page.locator("#graph path")).to_have_count(2)
    hold = project.write("hold", "")
    project.prompts(5)
    collector = project.start_collector(via=running)
    expect(verdict).to_contain_text(re.compile("env is the bottleneck.* 3 are queued"))
    expect(page.locator(".node.hot")).to_contain_text("5in flight")
    expect(page.locator("#history .trace")).to_have_count(3)
    hold.unlink()
    collector.ends_with(0)
    expect(page.locator("tr", has_text="/run").locator("td").nth(9)).to_have_text("5")
    os.kill(running.instance("model")["pid"], signal.SIGKILL)
    expect(page.locator(".node", has_text="mock_model")).to_contain_text("1× restarted")
    page.may_log = "net::ERR_"
    running.process.terminate()
    expect(page.locator("#problems")).to_contain_text("does not answer")
