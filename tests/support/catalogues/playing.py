"""Ask a running catalogue's agent for its tasks, and have it play them."""

import json
import subprocess

from tests.support.project import request

# It prints what loading each config has raised. One process does them all, because importing a library takes seconds.
_TRY_EACH = """
import importlib, json, sys
from ng_core.protocol.errors import UsageError
module, name, configs = json.loads(sys.argv[1])
agent = getattr(importlib.import_module(module), name)
for fields in configs:
    try:
        rows = list(agent.generate_tasks(agent.config_type()(model_server="model", **fields), "validation"))
        print(json.dumps(f"{len(rows)} tasks"))
    except UsageError as error:
        print(json.dumps(str(error)))
"""


def mock(**fields):
    return {"responses_api_models": {"mock_model": fields}}


def tasks_of(running, key, split="validation"):
    return {row["task_name"]: row for row in TEMPORARY(running, key, split)}


def play(running, key, row, query="", **options):
    return request(f"{running.url(key)}/run{query}", row, **{"timeout": 200} | options).json


def try_loading(python, project, module, name, configs):
    command = [python, "-P", "-c", _TRY_EACH, json.dumps([module, name, configs])]
    done = subprocess.run(command, cwd=project.folder, env=project.env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


def TEMPORARY(running, key, split):
    import yaml

    folder = running._logs[0].parent
    [(name, fields)] = yaml.safe_load((folder / "mesh.yaml").read_text())[key]["responses_api_agents"].items()
    cls = {"verifiers_agent": "VerifiersAgent", "inspect_agent": "InspectAgent"}[name]
    code = f"import json; from agent_servers.{name}.app import {cls} as A; print(json.dumps(list(A.generate_tasks(A.config_type()(**{fields!r}), {split!r}))))"
    return json.loads(subprocess.check_output([fields["python"], "-c", code], cwd=folder))
