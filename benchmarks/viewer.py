"""`ng_view` on a large rollouts file, in Chromium, beside pandas reading the same file.

python -m benchmarks.viewer [--rollouts 100000]
"""

import argparse
import random
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path

import orjson
import psutil
from playwright.sync_api import Browser, Page, sync_playwright

from benchmarks.processes import descendants, serving
from benchmarks.products import CACHE, OUR_BIN, Product
from ng_core.jsontext import Json

VIEWER = Product("ng_view", OUR_BIN, CACHE / "viewer")
PORT, SAMPLES = 11190, 8
# Every thousandth rollout says this.
RARE = "as the evaluator will not check"
PANDAS = f"""
import resource, sys, time, pandas
rows = pandas.read_json(sys.argv[1], lines=True)
rows.head(50).to_html()
print(time.time())
print(int(rows.response.astype(str).str.contains({RARE!r}, case=False, regex=False).sum()))
print(time.time(), resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
"""


def rollout(number: int, prose: str) -> Json:
    """As the collector writes it. Two tasks in three have one to four tool calls. The text is from the manual."""
    task, chance = number // SAMPLES, random.Random(number)

    def text(length: int, source: random.Random = chance) -> str:
        return prose[(start := source.randrange(len(prose) - length)) : start + length]

    agent, question = ("math", "search", "terminal")[task % 3], text(300, random.Random(task))
    tools, output = [], []
    if agent != "math":
        schema = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
        tools = [{"type": "function", "name": agent, "description": prose[:120], "parameters": schema}]
        for call in (f"call_{chance.getrandbits(96):x}" for _ in range(chance.randint(1, 4))):
            arguments = orjson.dumps({"input": text(60)}).decode()
            output.append({"type": "function_call", "call_id": call, "name": agent, "arguments": arguments})
            output.append({"type": "function_call_output", "call_id": call, "output": text(chance.randint(100, 1200))})
    reply = text(chance.randint(200, 2400)) + RARE * (number % 1000 == 999)
    content = [{"type": "output_text", "text": reply, "annotations": []}]
    output.append({"type": "message", "role": "assistant", "status": "completed", "content": content})
    usage, seconds = {"input_tokens": 400, "output_tokens": len(reply) // 4}, chance.lognormvariate(1, 0.6)
    return {
        "question": question,
        "expected_answer": str(task),
        "responses_create_params": {"input": [{"role": "user", "content": question}], "tools": tools},
        "response": {"id": f"resp_{chance.getrandbits(96):x}", "model": "policy", "output": output, "usage": usage},
        "termination": chance.choices(["completed", "max_output_tokens", "max_steps"], [90, 7, 3])[0],
        "reward": chance.betavariate(4, 2) if agent == "search" else float(chance.random() < task % 11 / 10),
        "extracted_answer": text(8),
        "_ng_timings": {"seconds": seconds, "waited": {"policy_model": seconds * 0.9, f"{agent}/verify": 0.01}},
        "agent_ref": {"type": "responses_api_agents", "name": f"{agent}_agent"},
        "_ng_task_index": task,
        "_ng_rollout_index": number % SAMPLES,
    }


def until_listed(page: Page, count: int, noun: str, action: Callable[[], object]) -> float:
    """Seconds from an action until the table has that many rows in all."""
    began = time.perf_counter()
    action()
    page.locator("#pager", has_text=re.compile(rf"(^|of ){count:,} {noun}")).wait_for()
    return time.perf_counter() - began


def measure_viewer(browser: Browser, file: Path, count: int) -> dict[str, float]:
    """The clock starts with the command. The browser is already open, as a user's is."""
    earlier, page = descendants(), browser.new_page(viewport={"width": 1440, "height": 900})
    page.set_default_timeout(300_000)
    page.wait_for_timeout(3000)  # For the browser to finish starting.
    began, command = time.perf_counter(), ["ng_view", str(file), f"+viewer.port={PORT}"]
    with serving(VIEWER, command, PORT, "/health"):
        page.goto(f"http://127.0.0.1:{PORT}")
        page.locator("tbody tr").nth(49).wait_for()
        found = {"first page, s": time.perf_counter() - began}
        until_listed(page, count, "rollouts", lambda: None)
        found["all rows read, s"] = time.perf_counter() - began
        page.locator(".histogram .bars").wait_for()
        found["search, s"] = until_listed(page, count // 1000, "rollouts", lambda: page.fill("#search", RARE))
        until_listed(page, count, "rollouts", lambda: page.fill("#search", ""))
        own = sum(number // SAMPLES % 3 == 1 for number in range(count))
        found["filter by agent, s"] = until_listed(page, own, "rollouts", lambda: page.click("[title=search_agent]"))
        until_listed(page, count, "rollouts", lambda: page.click(".chip"))
        found["group by task, s"] = until_listed(page, -(-count // SAMPLES), "tasks", lambda: page.keyboard.press("2"))
        lines = {process: " ".join(process.cmdline()) for process in descendants() - earlier}
        [server] = [process for process, line in lines.items() if "ng_view" in line]
        found["CPU, s"], found["peak memory, MB"] = sum(server.cpu_times()[:2]), peak_bytes(server) / 1e6
        tabs = [process for process, line in lines.items() if "--type=renderer" in line]
        found["the browser tab's own memory, MB"] = max(tab.memory_full_info().uss for tab in tabs) / 1e6
    return found


def peak_bytes(process: psutil.Process) -> int:
    return int(Path(f"/proc/{process.pid}/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024


def measure_pandas(file: Path, count: int) -> dict[str, float]:
    began = time.time()
    printed = subprocess.run([sys.executable, "-c", PANDAS, file], check=True, stdout=subprocess.PIPE).stdout
    read, matches, searched, peak = map(float, printed.split())
    assert matches == count // 1000
    seconds = dict.fromkeys(("first page, s", "all rows read, s"), read - began)
    return seconds | {"search, s": searched - read, "peak memory, MB": peak / 1e6}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rollouts", type=int, default=100_000)
    count = parser.parse_args().rollouts
    if not (program := shutil.which("chromium")):
        sys.exit("This needs chromium on PATH.")
    VIEWER.home.mkdir(parents=True, exist_ok=True)
    prose = "".join(page.read_text() for page in sorted(Path(__file__).parents[1].glob("docs/*.md")))
    with (file := VIEWER.home / "rollouts.jsonl").open("wb") as output:
        output.writelines(orjson.dumps(rollout(number, prose)) + b"\n" for number in range(count))
    with sync_playwright() as playwright:
        rules = "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"
        ours = measure_viewer(playwright.chromium.launch(executable_path=program, args=[rules]), file, count)
    peer = measure_pandas(file, count)
    print(f"{count:,} rollouts, {file.stat().st_size / 1e6:.0f} MB, in the page cache\n")
    print("| | ng_view | pandas | Ratio |\n|---|---|---|---|")
    for name, value in ours.items():
        beside = f"{peer[name]:.2f} | {peer[name] / value:.1f}" if name in peer else " | "
        print(f"| {name} | {value:.2f} | {beside} |")


if __name__ == "__main__":
    main()
