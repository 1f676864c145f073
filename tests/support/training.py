"""A model with a vocabulary of a few words, which learns in seconds, and tasks for it."""

import json
import random

from tests.support.project import mesh

COLOURS = ["red", "green", "blue"]
LOOK = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
TEMPLATE = (
    "{% for t in tools or [] %}{{ t.function.name }} {% endfor %}{% for m in messages %}{{ m.role }} {{ m.content }}"
    "{% for c in m.tool_calls or [] %}<tool_call>{{ c.function | tojson }}</tool_call>{% endfor %}<end>{% endfor %}"
    "assistant "
)
ENVIRONMENTS = """
    import os
    from pydantic import BaseModel
    from ng_core import Environment, tool

    class Task(BaseModel):
        colour: str

    class Say(Environment[Task]):
        async def verify(self, response):
            if os.path.exists("broken"):
                raise RuntimeError("the verifier has a bug")
            return response.final_text.strip() == self.task.colour

    class Look(Say):
        @tool
        async def look(self): return self.task.colour
"""
# No episode ends before the test says so.
HELD = """
    import asyncio, os
    from ng_core import Environment

    class Held(Environment):
        async def verify(self, response):
            while not os.path.exists("go"):
                await asyncio.sleep(0.05)
            return response.final_text.strip() == self.task.colour
"""


def save_guesser(folder, width=64):
    """It knows the form of a reply, and guesses: at a colour, and at whether to call the tool first."""
    import torch
    import transformers
    from tokenizers import Tokenizer, models, pre_tokenizers

    words = ["<unknown>", "<end>", LOOK, "user", "assistant", "tool", "look", "say", "guess", *COLOURS]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.add_tokens([LOOK])
    torch.manual_seed(0)
    torch.set_num_threads(1)
    sizes = {"hidden_size": width, "intermediate_size": width, "num_hidden_layers": 1, "vocab_size": len(words)}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 256}
    # With the usual, smaller weights, one step of Adam can wreck it.
    config = transformers.LlamaConfig(**sizes, **heads, initializer_range=0.2, eos_token_id=1, bos_token_id=None)
    model = transformers.LlamaForCausalLM(config)
    # Right 3 times in 7. A model that had learnt to ignore its input would take far longer to unlearn that.
    pairs = [(seen, said) for seen in COLOURS for said in [*COLOURS, *COLOURS, seen]]
    texts = [f"user say {seen}<end>assistant {said}<end>" for seen, said in pairs]
    texts += [f"look user guess<end>assistant {said}<end>" for said in COLOURS] * 7
    after_a_call = f"look user guess<end>assistant {LOOK}<end>tool"
    texts += [f"{after_a_call} {seen}<end>assistant {said}<end>" for seen, said in pairs]
    labels = torch.nn.utils.rnn.pad_sequence([torch.tensor(tokenizer.encode(text)) for text in texts], True, -100)
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(80):
        model(input_ids=labels.clamp(min=0), labels=labels).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def write_task(project, model, *, tools=False, engine=None, **trainer):
    """mesh.yaml with a trainer. The task is to repeat a colour, or with `tools` to look it up."""
    project.write("env.py", ENVIRONMENTS)
    colours = random.Random(0).sample(COLOURS * 10, 30)
    rows = [{"prompt": "guess" if tools else f"say {colour}", "colour": colour} for colour in colours]
    datasets = [
        {"type": kind, "jsonl_fpath": project.write(f"{kind}.jsonl", rows).name} for kind in ("train", "validation")
    ]
    name, fields = engine or ("transformers_model", {})
    policy = {name: {"model_name": str(model), "max_new_tokens": 3, **fields}}
    environment = {"colours": {"entrypoint": "env.py:Look" if tools else "env.py:Say"}}
    fields = {"model_server": "model", "learning_rate": 2e-3, "groups_per_step": 6, "validate_every": None} | trainer
    trainer = {"trainer_server": {"policy_trainer": fields}}
    config = mesh(policy, environment, {"datasets": datasets, "max_steps": 2}, trainer=trainer, output_dir="run")
    project.write("mesh.yaml", config)
    return config


def start_training(project, *arguments):
    return project.start("ng_train", "+config_paths=[mesh.yaml]", *arguments)


def lines(path):
    return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]] if path.exists() else []


def step_rows(project):
    return [row for row in lines(project.folder / "run/metrics.jsonl") if "step_seconds" in row]


def held_out(project):
    rows = lines(project.folder / "run/metrics.jsonl")
    return {row["step"]: row["val_reward_mean"] for row in rows if "val_reward_mean" in row}
