"""Checkpoints train as their makers publish them."""

import pytest

from tests.support.layouts import LAYOUTS, own_code
from tests.support.training import TEMPLATE, start_training, step_rows, write_task

pytestmark = pytest.mark.training
# A random model earns both rewards.
BY_LENGTH = """
    from ng_core import Environment

    class Say(Environment):
        def verify(self, response): return len(response.final_text) % 2
"""


@pytest.mark.parametrize("save", LAYOUTS)
def test_a_base_model_trains_for_two_steps(project, guesser, save):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(guesser)
    tokenizer.chat_template = None
    tokenizer.save_pretrained(folder := project.folder / "model")
    save(folder, len(tokenizer))
    project.write("chat.jinja", TEMPLATE)
    # Some replies pass LongRoPE's original context, and some don't.
    settings = {"chat_template": "chat.jinja", "max_new_tokens": 12, "trust_remote_code": save is own_code}
    write_task(project, folder, engine=("transformers_model", settings), max_steps=2, groups_per_step=2)
    project.write("env.py", BY_LENGTH)
    project.env |= {"HF_MODULES_CACHE": str(project.folder / "modules")}
    start_training(project).ends_with(0)
    rows = step_rows(project)
    assert len(rows) == 2
    assert all(row["logprob_abs_diff"] < 1e-3 and row["grad_norm"] > 0 for row in rows)
    assert (project.folder / "run/final/chat_template.jinja").read_text().strip() == TEMPLATE.strip()
    assert (project.folder / "run/final/own.py").exists() == (save is own_code)
