"""A server's example rows, each with the model's replies and the reward that NeMo Gym has recorded for it."""

import json
from dataclasses import dataclass
from pathlib import Path

from ng_core.jsontext import Json
from ng_core.protocol.responses import as_items, text_of

PARAMS = "responses_create_params"


@dataclass(frozen=True)
class Recording:
    row: Json
    # The items of each of the model's replies.
    turns: list[list[Json]]
    reward: float
    agent: str | None = None
    # Otherwise the row has only what the recording has kept of its task.
    is_an_example: bool = True


def examples_in(folder: Path) -> list[Json]:
    """Those of `example.jsonl` come first."""
    files = sorted(folder.glob("data/*example*.jsonl"), key=lambda file: (file.name != "example.jsonl", file.name))
    return [row for file in files if "rollouts" not in file.name for row in _rows(file) if PARAMS in row]


def recordings_in(folder: Path) -> list[Recording]:
    """A recording often leaves out the task's fields, so it is joined to the example that has its prompt."""
    examples = examples_in(folder)
    recordings = []
    for recorded in _rows(folder / "data/example_rollouts.jsonl"):
        turns = _turns((recorded.get("response") or {}).get("output") or [])
        # Where several examples fit equally well, the recording's number says which one it is.
        number = recorded.get("_ng_task_index", 0)
        candidates = examples[number : number + 1] + examples
        matches = [row for row in candidates if PARAMS in recorded and _has_prompt(recorded, row)]
        if turns and isinstance(recorded.get("reward"), int | float) and PARAMS in recorded:
            own = {name: value for name, value in recorded.items() if name not in ("response", "reward")}
            row = max(matches, key=lambda row: _shared_fields(row, recorded), default=own)
            task = {name: value for name, value in row.items() if name != "agent_ref" and not name.startswith("_ng_")}
            agent = (recorded.get("agent_ref") or {}).get("name")
            recordings.append(Recording(task, turns, recorded["reward"], agent, is_an_example=bool(matches)))
    return recordings


def _rows(file: Path) -> list[Json]:
    lines = file.read_bytes().splitlines() if file.is_file() else []
    return [json.loads(line) for line in lines if line.startswith(b"{")]


def _has_prompt(recorded: Json, example: Json) -> bool:
    """An episode of reset and step records its first observation as a further message of the prompt."""
    prompt = _prompt(recorded)
    return _prompt(example) == prompt or ("terminated" in recorded and _prompt(example) == prompt[:-1])


def _prompt(row: Json) -> list[tuple[str, list[str]]]:
    contents = [item.get("content") for item in as_items(row[PARAMS].get("input") or [])]
    return [(text_of(content), _images(content)) for content in contents]


def _images(content: object) -> list[str]:
    return [part["image_url"] for part in content if part.get("image_url")] if isinstance(content, list) else []


def _shared_fields(example: Json, recorded: Json) -> int:
    return sum(recorded.get(name) == value for name, value in example.items())


def _turns(output: list[Json]) -> list[list[Json]]:
    """The model's items, split at tools' results and the environment's messages."""
    turns: list[list[Json]] = [[]]
    for item in output:
        if item.get("type") == "function_call_output" or item.get("role") not in ("assistant", None):
            turns.append([])
        else:
            turns[-1].append(item)
    return [turn for turn in turns if turn]
