import asyncio

import pytest

from ng_core.config.load import load_config
from ng_core.protocol.errors import RunError
from rollmesh.collect.plan import make_plan
from rollmesh.launch.layout import instances_of
from tests.support.project import mesh


def test_an_input_that_changes_after_it_was_counted_is_noticed(project):
    source = project.prompts(3)
    config = load_config([f"+config_paths=[{project.write('mesh.yaml', mesh())}]", f"+input_jsonl_fpath={source}"])
    plan = asyncio.run(make_plan(config, instances_of(config)))
    assert [task for task, _ in plan.rows()] == [0, 1, 2]
    source.write_text(source.read_text().replace("task 1", "another task"))
    with pytest.raises(RunError, match="changed at line 2"):
        list(plan.rows())
