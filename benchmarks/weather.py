"""Rollmesh beside NeMo Gym on the weather workload: two model calls and one tool call, with an instant model.

Both get the same commands, rows and upstream, on default settings. Logs and rollouts stay in .cache/bench/.
"""

import argparse
import json
import os
import shutil
import sys
import time
from dataclasses import dataclass
from pathlib import Path
from statistics import median
from typing import Any

from rich.console import Console
from rich.table import Table

from benchmarks import isolation
from benchmarks.processes import cpu_seconds, descendants, get, pss_bytes, serving, timed
from benchmarks.products import PEER, ROLLMESH, Product, install_peer

HEAD_PORT, UPSTREAM_PORT = 11000, 18000
STARTS, DUMPS, WARM_UP_ROLLOUTS, SETTLE_SECONDS = 3, 5, 16, 5
AGENT = "example_single_tool_call_simple_agent"
MESH = [
    "+config_paths=[resources_servers/example_single_tool_call/configs/example_single_tool_call.yaml,"
    "responses_api_models/openai_model/configs/openai_model.yaml]",
    f"+policy_base_url=http://127.0.0.1:{UPSTREAM_PORT}/v1",
    "+policy_api_key=not-a-real-key",
    "+policy_model_name=mock",
]
TOOL = {
    "type": "function",
    "name": "get_weather",
    "description": "Get the current weather in a city.",
    "parameters": {
        "type": "object",
        "properties": {"city": {"type": "string"}},
        "required": ["city"],
        "additionalProperties": False,
    },
    "strict": True,
}


@dataclass(frozen=True)
class Figure:
    label: str
    value: float
    decimals: int
    more_is_better: bool = False


def measure(product: Product, rollouts: int, parallel: int) -> list[Figure]:
    print(f"Measuring {product.name}", file=sys.stderr)
    upstream = descendants()
    run = (product, ["ng_run", *MESH], HEAD_PORT, "/health")
    # Not counted: a first run compiles bytecode, and the peer's builds an environment for each server.
    with serving(*run):
        collect(product, WARM_UP_ROLLOUTS, parallel)
    starts = []
    for _ in range(STARTS - 1):
        with serving(*run) as seconds:
            starts.append(seconds)
    with serving(*run) as seconds:
        starts.append(seconds)
        time.sleep(SETTLE_SECONDS)
        idle, cpu_before = pss_bytes(upstream), cpu_seconds(upstream)
        collecting = collect(product, rollouts, parallel)
        cpu = cpu_seconds(upstream) - cpu_before
    dumps = [timed(product, ["ng_dump_config", *MESH]) for _ in range(DUMPS)]
    return [
        Figure("Rollouts a second", rollouts / collecting, 1, more_is_better=True),
        Figure("CPU per rollout (ms)", 1000 * cpu / rollouts, 2),
        Figure("Warm start to ready (s)", median(starts), 2),
        Figure("ng_dump_config (s)", median(dumps), 2),
        Figure("Idle memory, PSS (MB)", idle / 1e6, 0),
    ]


def collect(product: Product, rollouts: int, parallel: int) -> float:
    """Seconds that a collection takes. Exits unless all of its work was really done."""
    folder = product.home / "collection"
    # An earlier output would be resumed.
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir()
    tasks, output = folder / "tasks.jsonl", folder / "rollouts.jsonl"
    prompts = [f"Question {number}: what is the weather like in Oslo?" for number in range(rollouts)]
    tasks.write_text("".join(json.dumps(task(prompt)) + "\n" for prompt in prompts))
    files = [
        f"+input_jsonl_fpath={tasks.relative_to(product.home)}",
        f"+output_jsonl_fpath={output.relative_to(product.home)}",
    ]
    calls_before = upstream_calls()
    seconds = timed(
        product, ["ng_collect_rollouts", f"+agent_name={AGENT}", f"+num_samples_in_parallel={parallel}", *files]
    )
    if not all_rewarded(output, prompts):
        sys.exit(f"{product.name} did not score each of {rollouts} rows once, with reward 1; see {output}")
    if (calls := upstream_calls() - calls_before) != 2 * rollouts:
        sys.exit(f"{product.name} made {calls} model calls for {rollouts} rollouts, not two for each.")
    return seconds


def task(prompt: str) -> dict[str, Any]:
    instruction = {"role": "developer", "content": "You are a helpful assistant. Use your tools to answer."}
    return {"responses_create_params": {"input": [instruction, {"role": "user", "content": prompt}], "tools": [TOOL]}}


def all_rewarded(output: Path, prompts: list[str]) -> bool:
    rows = map(json.loads, output.read_bytes().splitlines())
    scored = [(row["responses_create_params"]["input"][-1]["content"], row.get("reward") == 1) for row in rows]
    return sorted(scored) == sorted((prompt, True) for prompt in prompts)


def upstream_calls() -> int:
    return int(get(UPSTREAM_PORT, "/calls") or sys.exit("The mock upstream has stopped."))


def table(title: str, ours: list[Figure], theirs: list[Figure] | None) -> Table:
    caption = f"Rate over the whole command; CPU and memory of all processes; medians of {STARTS} starts, {DUMPS} dumps"
    result = Table("", title=title, caption=caption)
    for heading in [ROLLMESH.name, PEER.name, "Times better"] if theirs else [ROLLMESH.name]:
        result.add_column(heading, justify="right")
    for row, our in enumerate(ours):
        cells = [our.label, f"{our.value:,.{our.decimals}f}"]
        if theirs:
            their = theirs[row].value
            ratio = our.value / their if our.more_is_better else their / our.value
            cells += [f"{their:,.{our.decimals}f}", f"{ratio:.1f}"]
        result.add_row(*cells)
    return result


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.weather", description=__doc__)
    parser.add_argument("--rollouts", type=int, default=5000, help="rollouts to collect (%(default)s)")
    parser.add_argument("--parallel", type=int, default=256, help="rollouts at once (%(default)s)")
    parser.add_argument("--no-peer", action="store_true", help="measure only Rollmesh")
    parser.add_argument("--peer-python", metavar="PATH", help="the Python 3.13 to install the peer with")
    args = parser.parse_args()
    if min(args.rollouts, args.parallel) < 1:
        parser.error("--rollouts and --parallel must be at least 1")
    return args


def main() -> None:
    args = parse_arguments()
    if isolation.is_inside():
        isolation.bring_loopback_up()
    elif (obstacle := isolation.obstacle()) is None:
        if not args.no_peer:
            install_peer(args.peer_python)
        sys.exit(isolation.rerun_inside())
    elif not args.no_peer:
        sys.exit(f"The peer starts Ray, so it runs only in a network namespace ({obstacle}). Try --no-peer.")
    ROLLMESH.home.mkdir(parents=True, exist_ok=True)
    mock = [Path(sys.executable).name, str(Path(__file__).with_name("mock_upstream.py")), str(UPSTREAM_PORT)]
    with serving(ROLLMESH, mock, UPSTREAM_PORT, "/calls"):
        ours = measure(ROLLMESH, args.rollouts, args.parallel)
        theirs = None if args.no_peer else measure(PEER, args.rollouts, args.parallel)
    title = f"{args.rollouts:,} rollouts, {args.parallel} at once, {len(os.sched_getaffinity(0))} cores"
    Console().print(table(title, ours, theirs))


if __name__ == "__main__":
    main()
