"""For the viewer: the Chromium that is installed on this machine, the command, and rows to show."""

import asyncio
import contextlib
import os
import re
import shutil
from pathlib import Path

import pytest

from ng_cli.viewer.run import open_run


@contextlib.contextmanager
def chromium():
    program = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("needs chromium on PATH")
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        # No name resolves, so the browser's own services stay on this machine too.
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        with contextlib.closing(playwright.chromium.launch(executable_path=program, args=[rules])) as browser:
            yield browser


def expect(locator):
    from playwright.sync_api import expect

    expect.set_options(timeout=60_000)
    return expect(locator)


def column(page, number):
    return page.locator(f"#content tbody td:nth-child({number})")


def opened(path, max_row_bytes=10_000):
    """A run as the viewer has read it."""
    run = open_run(Path(path), max_row_bytes)
    asyncio.run(run.refresh())
    return run


def start_viewer(project, *arguments):
    """The command, with its `address`."""
    viewer = project.start("ng_view", *arguments, "+viewer.port=0").ready()
    viewer.address = re.search(r"viewer is at (\S+);", viewer.stdout)[1]
    return viewer


def scored(task, reward=1, sample=0, prompt=None, reply="Yes.", **fields):
    """A row as the collector writes it."""
    said = {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": reply}]}
    return {
        "responses_create_params": {"input": [{"role": "user", "content": prompt or f"question {task}"}]},
        "response": {"output": [said]},
        "termination": "completed",
        "reward": reward,
        "agent_ref": {"name": "agent"},
        "_ng_task_index": task,
        "_ng_rollout_index": sample,
    } | fields


def failed(task, sample=0, message="it broke"):
    error = {"type": "environment_error", "message": message, "server": "env", "retryable": False}
    return {"agent_ref": {"name": "agent"}, "_ng_task_index": task, "_ng_rollout_index": sample, "error": error}


def write_training_run(project, folder, validations, most_saved=None):
    """`validations` has each step's rewards, one for each held-out task. Every training rollout scores 9."""
    metrics = []
    for step, rewards in validations.items():
        if step:
            metrics.append({"step": step, "reward_mean": 9, "scored": 1})
            project.write(f"{folder}/episodes/step_{step}.jsonl", [scored(0, 9, source="agent")])
        metrics.append({"step": step, "val_reward_mean": sum(rewards) / len(rewards), "val_scored": len(rewards)})
        rows = [scored(task, reward, source="agent") for task, reward in enumerate(rewards)]
        project.write(f"{folder}/episodes/validation_{step}.jsonl", rows[:most_saved])
    project.write(f"{folder}/metrics.jsonl", metrics)
