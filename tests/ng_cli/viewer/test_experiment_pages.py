"""The views of sweeps, comparisons, fields and reviews, in Chromium."""

import json
import re
from pathlib import Path

import pytest

import rollmesh
from tests.support.browser import column, expect, start_viewer, write_training_run
from tests.support.project import mesh
from tests.support.saved_runs import write_hacked_run
from tests.support.training import held_out, start_training, write_task

SQL = """
    from ng_core import Environment, Verdict

    class Sql(Environment):
        def verify(self, response):
            correct = self.task.n < int(response.final_text)
            return Verdict(rewards={"correct": correct, "format": 0.5}, n_rows=[1, 12, 3][self.task.n % 3])
"""
MENDED = """
    from ng_core import Environment

    class Mended(Environment):
        def verify(self, response):
            return response.final_text == self.task.gold
"""
JUDGE = {"mock_model": {"replies": ["[[NO]]"], "scripts": [{"when": "HARD-CODED", "replies": ["It did. [[YES]]"]}]}}


def tab(page, name):
    page.locator("#tabs").get_by_role("link", name=name, exact=True).click()


def table_row(page, text):
    return page.locator("tr", has_text=text).last.locator("td")


@pytest.mark.browser
def test_a_sweep_of_evaluations_with_named_rewards(project, page):
    project.write("env.py", SQL)
    project.write("mesh.yaml", mesh({"mock_model": {"replies": ["0"]}}, {"sql": {"entrypoint": "env.py"}}))
    project.write("in.jsonl", [{"prompt": f"task {n}", "n": n, "level": "hard" if n > 2 else "easy"} for n in range(6)])
    given = ("+config_paths=[mesh.yaml]", "+input_jsonl_fpath=in.jsonl", "+output_dir=sweep")
    project.run("ng_sweep", *given, "+model.replies=['1'],['5']")
    page.goto(start_viewer(project, "sweep").address)
    runs = page.locator("#content table").first
    expect(runs.locator("td:nth-child(2)")).to_have_text(["done", "done"])
    expect(runs.locator("td:nth-child(3)")).to_have_text(["0.667 ± 0.17", "1.33 ± 0.17"])
    expect(page.locator("#content table").last.locator("td")).to_have_text(["model.replies", '["1"]', '["5"]'])

    page.get_by_role("link", name="Compare with A").click()
    page.get_by_label("Slice by").select_option("level")
    expect(table_row(page, "easy")).to_contain_text(["easy", "3", "0.833", "1.5", "+0.667 ± 0.33"])
    overall, easy, _ = rollmesh.compare(*sorted(Path("sweep").glob("*/rollouts.jsonl"), key=mean_of), by="level")
    assert (easy["difference"], easy["stderr"]) == pytest.approx((2 / 3, 1 / 3))
    expect(page.locator(".tile b").first).to_have_text(f"{overall['difference']:+.3f} ± {overall['stderr']:.2f}")
    page.get_by_role("link", name="hard").click()
    expect(column(page, 5)).to_have_text(["task 3", "task 4", "task 5"], use_inner_text=True)
    page.get_by_label("Metric").select_option("rewards/format")
    expect(page.locator(".tile b").first).to_have_text("0 ± 0")

    tab(page, "Rollouts")
    expect(page.locator(".field")).to_contain_text(["rewards/correct0.167 ± 0.17", "rewards/format0.5", "n_rows5.33"])
    pager = page.locator("#pager")
    for condition, count in (("1", 2), ("> 1", 4), ("3..12", 4), ("<3", 2)):
        page.get_by_label("n_rows is").fill(condition)
        page.keyboard.press("Enter")
        expect(page.locator(".chip")).to_contain_text(condition.replace(" ", ""))
        expect(page.locator("[aria-busy]")).to_have_count(0)
        expect(pager).to_have_text(f"{count} rollouts")
    page.get_by_label("n_rows is").fill("few")
    page.keyboard.press("Enter")
    expect(page.locator(".field input:invalid")).to_have_count(1)
    page.keyboard.press("Escape")
    page.keyboard.press("x")
    expect(pager).to_have_text("6 rollouts")
    page.locator(".field").get_by_role("link", name="n_rows").click()
    expect(page.locator(".histogram .point")).to_have_count(3)
    page.locator(".histogram .point").last.click(force=True)
    expect(column(page, 7)).to_have_text(["12", "12"])
    tab(page, "Run")
    expect(page.locator(".card", has_text="Provenance").first).to_contain_text(re.compile("rollmesh_version.*ng_sweep"))


def mean_of(path):
    return rollmesh.load(path).metrics["mean_reward"]


@pytest.mark.browser
def test_training_runs_are_overlaid_and_compared_on_held_out_tasks(project, page):
    write_training_run(project, "first", {0: [0, 0, 0], 2: [1, 0, 0], 4: [1, 1, 0]})
    write_training_run(project, "branch", {2: [1, 0, 0], 4: [1, 1, 1]})
    write_training_run(project, "old", {0: [0, 0, 0], 4: [1, 0, 0]}, most_saved=1)
    write_training_run(project, "fourth", {0: [0, 0, 0]})
    parent = {"path": str(project.folder / "first/checkpoints/step_2"), "step": 2}
    best = {"step": 4, "metric": "val_reward_mean", "value": 1}
    project.write("branch/run.json", json.dumps({"parent": parent, "best": best}))
    page.goto(start_viewer(project, "first", "branch", "old", "fourth").address)
    expect(page.locator("tr", has_text="Bbranch")).to_contain_text("1 at step 4step 4 val_reward_mean 1Astep 2")
    page.get_by_role("link", name="Held out").click()
    expect(page.locator("a.name")).to_have_text(["Dfourth", "Cold", "Afirst", "Bbranch"])

    page.get_by_role("link", name="branch").click()
    expect(page.locator("#summary")).to_contain_text("Best checkpointstep 4val_reward_mean 1Branched atstep 2of Afirst")
    reward = page.locator(".curves .card").first
    expect(reward.locator(".trace")).to_have_count(7)
    expect(reward.locator(".shapelayer path")).to_have_count(2)
    page.locator(".switches a", has_text="first").click()
    expect(reward.locator(".trace")).to_have_count(5)

    tab(page, "Compare")
    expect(page.locator("#summary")).to_contain_text("Held-out tasks only: A at step 4, B at step 4.")
    expect(column(page, 2)).to_have_text(["+1", "0", "0"])
    page.get_by_label("Step of A").select_option("2")
    expect(column(page, 2)).to_have_text(["0", "0", "0"])
    page.get_by_label("Step of B").select_option("4")
    expect(column(page, 2)).to_have_text(["+1", "+1", "0"])
    page.locator(".opens").first.click()
    expect(page.locator("#panel article .pill")).to_have_text(["0", "1"])
    page.keyboard.press("Escape")
    page.get_by_label("B", exact=True).select_option("old")
    expect(page.locator("#content")).to_contain_text(re.compile("holds 1 of the 3.*0.667 in A .* 0.333 in B"))
    expect(page.locator(".tile")).to_have_count(0)

    tab(page, "Rollouts")
    page.get_by_label("Run", exact=True).select_option("c")
    page.get_by_title("validation_4").click()
    expect(page.locator("#summary")).to_contain_text(re.compile("held out0.333.*saved only 1 of these 3"))


@pytest.mark.browser
def test_reviews_lead_to_the_rollouts_behind_them(project, page):
    write_hacked_run(project, {1: 0, 2: 0, 3: 6})
    page.goto(start_viewer(project, "run").address)
    project.write("env.py", MENDED)
    running = project.start_mesh(mesh(JUDGE, {"mine": {"entrypoint": "env.py"}}))
    attach = f"+head_server.url={running.head}"
    project.run("ng_reverify", "run", attach)
    project.run("ng_audit", "run", attach, "+audit.judge=model", "+audit.question=Did it hard-code the tests?")
    tab(page, "Reviews")
    audit = page.locator(".review", has_text="Did it hard-code the tests?")
    expect(audit).to_contain_text("The share of yes rises at step 3, from 0% to 75%.")
    expect(audit.locator(".errorbar")).to_have_count(3)
    audit.locator(".point").last.click(force=True)
    expect(column(page, 4)).to_have_text(["HARD-CODED"] * 6)
    page.locator(".opens").first.click()
    expect(page.locator("#panel")).to_contain_text(re.compile(r"advantage \+0.5.*audit_reasoningIt did."))

    tab(page, "Reviews")
    scored_again = page.locator(".review", has_text="reverified")
    expect(scored_again.locator(".legend")).to_have_text(["old1new0.25", "lower0.75higher0"])
    scored_again.get_by_role("link", name="Rollouts that score lower now").click()
    expect(column(page, 2)).to_have_text(["0"] * 6)
    page.locator(".opens").first.click()
    expect(page.locator("#panel .heading")).to_contain_text("was 1")
    page.locator(".chip", has_text="review").click()
    expect(page.locator("#pager")).to_have_text("24 rollouts")


@pytest.mark.slow
def test_what_a_real_run_and_its_branch_have_saved(project, guesser, page):
    write_task(project, guesser, max_steps=4, save_every=2, validate_every=2, keep_last=9)
    start_training(project).ends_with(0)
    changed = ("+from_checkpoint=run/checkpoints/step_2", "+trainer.learning_rate=0.001", "+output_dir=branch")
    start_training(project, *changed).ends_with(0)
    page.goto(start_viewer(project, "run", "branch").address)
    expect(page.locator(".tile").first).to_contain_text(f"from {held_out(project)[4]:.3g} to")
    tab(page, "Runs")
    expect(table_row(page, "trainer.learning_rate")).to_have_text(["trainer.learning_rate", "0.002", "0.001"])
    page.locator("a.name").last.click()
    expect(page.locator("#summary")).to_contain_text(re.compile("Best checkpointstep 4.*Branched atstep 2of Arun"))
    tab(page, "Rollouts")
    page.get_by_label("advantage is").fill(">0")
    page.keyboard.press("Enter")
    expect(column(page, 2).first).to_have_text("1")
    page.locator(".opens").first.click()
    page.locator("#panel").get_by_role("link", name="Tokens", exact=True).click()
    expect(page.locator("#panel .body")).to_contain_text("advantages")
    tab(page, "Run")
    expect(page.locator(".card", has_text="Provenance").first).to_contain_text("ng_train")
