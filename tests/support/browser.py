"""For the viewer: the Chromium that is installed on this machine, the command, and rows to show."""

import contextlib
import os
import re
import shutil

import pytest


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
