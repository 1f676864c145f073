"""The shipped config, with the real mini-swe-agent in Docker."""

import json
import random

import pytest

from tests.support.harnesses import installed
from tests.support.sandboxes import BASE, require, script
from tests.support.training import lines, start_training, step_rows

SUBMIT = "echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT"
DIGITS = range(10)
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{% for m in messages %}<{{ m.role }}>"
    "{{ m.content or '' }}{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}"
    "<end>{% endfor %}<assistant>"
)


def call(command):
    return f"<tool_call>{json.dumps({'name': 'bash', 'arguments': {'command': command}})}</tool_call>"


def save_digit_writer(folder):
    """Whatever the task says, it writes some digit to a file and then submits."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    writes = [call(f"echo {digit} > digit") for digit in DIGITS]
    whole = ["<end>", "<system>", "<user>", "<assistant>", "<tool>", call(SUBMIT), *writes]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(["<unknown>", *whole])}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.add_tokens(whole)
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 2048}
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2, eos_token_id=1, bos_token_id=None)
    model = transformers.LlamaForCausalLM(config)
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
    draw = random.Random(0)
    for _ in range(150):
        prompt = f"bash <system>{'word ' * 11}<end><user>{'word ' * draw.randrange(400, 520)}<end><assistant>"
        rest = f"{writes[0]}<end><tool>{'word ' * draw.randrange(4, 9)}<end><assistant>{call(SUBMIT)}<end>"
        ids = torch.tensor(tokenizer.encode(prompt + rest))
        first = len(tokenizer.encode(prompt))
        ids[first] = tokenizer.convert_tokens_to_ids(draw.choice(writes))
        at = torch.tensor([first, first + 1, len(ids) - 2, len(ids) - 1])
        logprobs = model(input_ids=ids[None], logits_to_keep=at - 1).logits[0].log_softmax(-1)
        of_any_digit = logprobs[0, tokenizer.convert_tokens_to_ids(writes)].mean()
        (-of_any_digit - logprobs[[1, 2, 3], ids[at[1:]]].sum()).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_mesh(project, model, *more_configs, **settings):
    require("docker")
    harnesses = {"mini-swe-agent": str(installed("mini-swe-agent"))}
    config = {
        "config_paths": ["configs/mini_swe_agent.yaml", *more_configs],
        "policy_model": {"responses_api_models": model},
        "sandbox": {"provider": "docker", "images": {"*": BASE}, "harnesses": harnesses, "max_containers": 2},
        "terminal_bench": {"network_build": False, "network_tests": False},
    }
    project.write("mesh.yaml", config | settings)


def write_task(project, name):
    """The higher the digit, the higher the reward."""
    project.write(f"tasks/{name}/task.toml", "")
    project.write(f"tasks/{name}/instruction.md", f"Do {name}.")
    project.write(f"tasks/{name}/tests/test.sh", "echo 0.$(cat digit || echo 0) > /logs/verifier/reward.txt")


@pytest.mark.parametrize(
    ("steps", "group_size"), [pytest.param(2, 2, marks=pytest.mark.docker), pytest.param(4, 4, marks=pytest.mark.slow)]
)
@pytest.mark.timeout(900)
def test_training_sees_what_was_sampled(project, steps, group_size):
    model = {"transformers_model": {"model_name": str(save_digit_writer(project.folder / "model"))}}
    trainer = {"groups_per_step": 1, "group_size": group_size, "learning_rate": 1e-3, "validate_every": None}
    write_mesh(project, model, "configs/train.yaml", trainer=trainer, output_dir="run")
    write_task(project, "digit")
    start_training(project, "+train_fpath=tasks", f"+max_steps={steps}").ends_with(0, seconds=800)
    rows = step_rows(project)
    assert len(rows) == steps
    assert all(row["logprob_abs_diff"] < 1e-3 for row in rows), rows
    assert any(row["grad_norm"] > 0 for row in rows), rows
    episodes = [
        row["episode"] for step in range(steps) for row in lines(project.folder / f"run/episodes/step_{step + 1}.jsonl")
    ]
    turns = [
        [len(each["turns"]) for each in episode["trajectories"][0]["payload"]["sequences"]] for episode in episodes
    ]
    assert [2] in turns, turns


@pytest.mark.slow
def test_each_way_in_which_it_ends_is_scored(project):
    write = script("", "echo 7 > digit")["replies"][0]
    replies = {
        "full": [write, {"error": "context_length_exceeded"}],
        "formless": [write, "I have no call to make."],
        "endless": [write],
        "submit": script("", "echo 7 > digit", SUBMIT)["replies"],
    }
    write_mesh(project, {"mock_model": {"scripts": [{"when": f"Do {n}.", "replies": r} for n, r in replies.items()]}})
    for name in replies:
        write_task(project, name)
    project.collect("+input_jsonl_fpath=tasks")
    rows = dict(zip(sorted(replies), project.records(), strict=True))
    calls = {
        name: sum(item["type"] == "function_call" for item in row["response"]["output"]) for name, row in rows.items()
    }
    assert calls == {"full": 1, "formless": 1, "endless": 50, "submit": 2}
    assert [(row["reward"], row["withheld"]) for row in rows.values()] == [(0.7, {})] * 4
    assert rows["full"]["termination"] == "context_length"
