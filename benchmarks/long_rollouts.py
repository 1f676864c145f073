"""CPU for one turn of a traced rollout, by the rollout's length.

Counted are the agent, the environment and the model server, with a real tokenizer, chat template and trace, up to the
finished episode. The engine is scripted, because a model's own cost would hide any growth in ours.
"""

import json
import sys
from argparse import Namespace
from contextlib import closing
from http.client import HTTPConnection
from pathlib import Path
from statistics import median

from rich.table import Table

from benchmarks.figures import Figure, table
from benchmarks.processes import cpu_seconds, serving
from benchmarks.products import ROLLMESH
from benchmarks.workload import HEAD_PORT, task

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
TOKENIZER = ROLLMESH.home / "tokenizer"
# The port of the agent that plays so many turns.
PORTS = {10: 18010, 100: 18100}
ROUNDS, TURNS_IN_A_ROUND = 5, 500


def download_tokenizer() -> None:
    from huggingface_hub import snapshot_download

    if not (TOKENIZER / "tokenizer.json").exists():
        snapshot_download(MODEL, local_dir=TOKENIZER, allow_patterns=["*config.json", "tokenizer.json"])


def turns(args: Namespace) -> Table:
    model = {"entrypoint": str(Path(__file__).with_name("scripted_model.py")), "model_name": str(TOKENIZER)}
    agent = {"model_server": "model", "resources_server": "weather"}
    config = {
        "model": {"responses_api_models": {"scripted_model": model}},
        "weather": {"resources_servers": {"example_simple_weather": {}}},
        **{
            f"agent_{length}": {"responses_api_agents": {"simple_agent": agent | {"max_steps": length, "port": port}}}
            for length, port in PORTS.items()
        },
    }
    (ROLLMESH.home / "turns.yaml").write_text(json.dumps(config, indent=1))
    with serving(ROLLMESH, ["ng_run", "+config_paths=[turns.yaml]"], HEAD_PORT, "/health"):
        tokens = {length: _play(length) for length in PORTS}
        rounds = [[_cpu_per_turn(length) for length in PORTS] for _ in range(ROUNDS)]
    short, long = map(median, zip(*rounds, strict=True))
    figures = [
        Figure(f"CPU per turn, 10 turns, {tokens[10]:,} tokens (ms)", 1000 * short, 2),
        Figure(f"CPU per turn, 100 turns, {tokens[100]:,} tokens (ms)", 1000 * long, 2),
        Figure("Ratio", long / short, 2),
    ]
    return table("Traced rollouts", f"All processes, with a scripted engine; medians of {ROUNDS} rounds", figures)


def _cpu_per_turn(length: int) -> float:
    before = cpu_seconds()
    for _ in range(TURNS_IN_A_ROUND // length):
        _play(length)
    return (cpu_seconds() - before) / TURNS_IN_A_ROUND


def _play(length: int) -> int:
    """The tokens in the episode. Exits unless each turn extended the one before it."""
    with closing(HTTPConnection("127.0.0.1", PORTS[length])) as connection:
        connection.request("POST", "/run?episode=true", json.dumps(task("What is the weather like in Oslo?")))
        scored = json.load(connection.getresponse())
    sequences = scored["episode"]["trajectories"][0]["payload"]["sequences"] if scored.get("reward") == 1 else []
    if [len(sequence["turns"]) for sequence in sequences] != [length]:
        sys.exit(f"A rollout of {length} turns did not give one sequence with all of them: {scored.get('error')}")
    return len(sequences[0]["ids"])
