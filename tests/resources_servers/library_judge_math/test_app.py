import asyncio
import json
import subprocess
import sys
from pathlib import Path

import pytest
from pydantic import ValidationError

from resources_servers.library_judge_math import app
from resources_servers.library_judge_math.app import LibraryJudgeMath, MathConfig, Task


def test_importing_the_app_loads_no_sympy():
    script = f"import sys, {app.__name__}; sys.exit('sympy' in sys.modules or 'math_verify' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


@pytest.mark.parametrize("column", ["expected_answer", "answer", "ground_truth"])
def test_gold_columns(column):
    assert Task.model_validate({column: 7}).expected_answer == "7"


def test_example_rows_are_tasks():
    lines = (Path(app.__file__).parent / "data/example.jsonl").read_text().splitlines()
    assert [Task.model_validate(json.loads(line)).expected_answer.isdigit() for line in lines] == [True] * 8


def test_asking_for_a_judge_is_refused():
    with pytest.raises(ValidationError, match="judge model is not supported"):
        MathConfig(should_use_judge=True)


@pytest.mark.parametrize(("judge", "use", "warnings"), [("judge", None, 1), ("judge", False, 0), (None, None, 0)])
def test_an_unused_judge_is_warned_about(caplog, judge, use, warnings):
    async def start_and_stop():
        async with LibraryJudgeMath.lifespan(MathConfig(judge_model_server=judge, should_use_judge=use)):
            pass

    asyncio.run(start_and_stop())
    assert caplog.text.count("no judge is consulted") == warnings
