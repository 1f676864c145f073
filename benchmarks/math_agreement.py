"""How often the maths verifier agrees with GSM8K's labels. Prints each disagreement.

FILE is in the format of example_model_solutions.jsonl in OpenAI's grade-school-math repository.
"""

import argparse
import asyncio
import json
import time
from pathlib import Path

from ng_core import Response
from ng_core.protocol.errors import MeshError
from resources_servers.library_judge_math.app import LibraryJudgeMath, MathConfig, Task


async def measure(path: Path, strip_marker: bool) -> None:
    rows = [(number, json.loads(line)) for number, line in enumerate(path.read_bytes().splitlines(), 1) if line.strip()]
    agreed = total = 0
    started = time.perf_counter()
    environment = LibraryJudgeMath()
    environment.config = MathConfig()
    async with LibraryJudgeMath.lifespan(environment.config) as environment.shared:
        for number, row in rows:
            environment.task = Task.model_validate(row)
            for model, sample in row.items():
                if not isinstance(sample, dict):
                    continue
                text = sample["solution"].rsplit("\nA:", 1)[0] if strip_marker else sample["solution"]
                try:
                    verdict = await environment.verify(Response.model_validate({"output": [{"content": text}]}))
                    agrees, outcome = verdict.reward == sample["is_correct"], repr(verdict.model_dump())
                except MeshError as error:
                    agrees, outcome = False, str(error)
                total += 1
                agreed += agrees
                if not agrees:
                    print(f"line {number}, {model}: labelled {sample['is_correct']}, got {outcome}")
                    print(f"  gold ends {row['ground_truth'][-20:]!r}; solution ends {text[-100:]!r}")
    print(f"{agreed} of {total} agree ({agreed / max(total, 1):.2%}) in {time.perf_counter() - started:.1f} s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("file", type=Path, metavar="FILE")
    parser.add_argument("--strip-marker", action="store_true", help="drop each 'A:' line, to test the last-number rule")
    arguments = parser.parse_args()
    asyncio.run(measure(arguments.file, arguments.strip_marker))
