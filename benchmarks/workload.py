"""The weather workload, two model calls and one tool call: its mesh, its rows, and a collection that is checked."""

import json
import shutil
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.processes import cpu_seconds, get, serving, timed
from benchmarks.products import ROLLMESH, Product

HEAD_PORT, UPSTREAM_PORT = 11000, 18000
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
# With quotes, brackets, line breaks and a sign beyond ASCII, because plain letters are several times cheaper to parse.
REPORT = 'The station said "cold", with wind from the north [3 m/s].\nIt is 4 °C at noon, and snow may follow. '


def mesh(product: Product, *overrides: str) -> AbstractContextManager[float]:
    """Yields the seconds until it was ready."""
    return serving(product, ["ng_run", *MESH, *overrides], HEAD_PORT, "/health")


def warm_up(product: Product) -> None:
    """A first run compiles bytecode, and the peer's builds an environment for each server."""
    with upstream(), mesh(product):
        Collection(product, 16, 16).run()


@contextmanager
def upstream(delay: float = 0) -> Iterator[None]:
    script = str(Path(__file__).with_name("mock_upstream.py"))
    with serving(
        ROLLMESH, [Path(sys.executable).name, script, str(UPSTREAM_PORT), str(delay)], UPSTREAM_PORT, "/calls"
    ):
        yield


def upstream_counts() -> dict[str, float]:
    counts: dict[str, float] = json.loads(get(UPSTREAM_PORT, "/calls") or sys.exit("The mock upstream has stopped."))
    return counts


def task(prompt: str) -> dict[str, Any]:
    instruction = {"role": "developer", "content": "You are a helpful assistant. Use your tools to answer."}
    return {"responses_create_params": {"input": [instruction, {"role": "user", "content": prompt}], "tools": [TOOL]}}


@dataclass(frozen=True)
class Collection:
    product: Product
    rollouts: int
    parallel: int
    prompt_bytes: int = 0

    def run(self) -> tuple[float, float]:
        """The whole command's seconds, and the CPU seconds of all of the product's processes."""
        with self.checked() as command:
            before = cpu_seconds() - upstream_counts()["cpu_seconds"]
            seconds = timed(self.product, command)
            return seconds, cpu_seconds() - upstream_counts()["cpu_seconds"] - before

    @contextmanager
    def checked(self) -> Iterator[list[str]]:
        """Yields the command. On leaving, exits unless all of its work was really done."""
        calls_before, name = upstream_counts()["calls"], self.product.name
        yield self.command()
        with (output := self.product.home / "collection/rollouts.jsonl").open("rb") as lines:
            scored = Counter(
                (hash(row["responses_create_params"]["input"][-1]["content"]), row.get("reward"))
                for row in map(json.loads, lines)
            )
        if scored != Counter((hash(prompt), 1) for prompt in self._prompts()):
            sys.exit(f"{name} did not score each of {self.rollouts} rows once, with reward 1; see {output}")
        if (calls := upstream_counts()["calls"] - calls_before) != 2 * self.rollouts:
            sys.exit(f"{name} made {calls} model calls for {self.rollouts} rollouts, not two for each.")

    def command(self) -> list[str]:
        """Writes the input too."""
        folder = self.product.home / "collection"
        # An earlier output would be resumed.
        shutil.rmtree(folder, ignore_errors=True)
        folder.mkdir()
        with (folder / "tasks.jsonl").open("w") as file:
            file.writelines(json.dumps(task(prompt)) + "\n" for prompt in self._prompts())
        files = ["+input_jsonl_fpath=collection/tasks.jsonl", "+output_jsonl_fpath=collection/rollouts.jsonl"]
        return ["ng_collect_rollouts", f"+agent_name={AGENT}", f"+num_samples_in_parallel={self.parallel}", *files]

    def _prompts(self) -> Iterator[str]:
        reports = REPORT * (self.prompt_bytes // len(REPORT))
        return (f"{reports}Question {number}: what is the weather like in Oslo?" for number in range(self.rollouts))
