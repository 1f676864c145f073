"""From a dataset's row to the gradient, beside TRL's trainers on the same model and batch."""

import json
import os
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from benchmarks.training import TRL_HOME, install_trl
from models_servers.tokens.template import ChatTemplate
from models_servers.tokens.transcribing import transcribe
from ng_core.datasets.chats import read_chat, read_pair
from ng_core.datasets.options import DatasetOptions
from ng_core.protocol.episode import Episode, Trajectory
from ng_core.protocol.transcripts import Transcript
from tests.support.backends import gradients_of, plain_copy, plain_logprobs, policy_of, random_model
from tests.support.models import SMOL
from tests.support.project import REPOSITORY
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import TrainingSample, mini_batches
from trainer_server.objectives.advantages import raw

pytestmark = [pytest.mark.slow, pytest.mark.timeout(900)]
# TRL finds the assistant's tokens by the `generation` tags.
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ '\\n' }}{% if m.role == 'assistant' %}"
    "{% generation %}{{ m.content }}<|im_end|>{% endgeneration %}{% else %}{{ m.content }}<|im_end|>{% endif %}"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant{{ '\\n' }}{% endif %}"
)


def talk(*texts, first="user"):
    roles = ("user", "assistant") if first == "user" else ("assistant", "user")
    return [{"role": roles[at % 2], "content": text} for at, text in enumerate(texts)]


class Pair:
    """Our learner, and TRL with the same weights."""

    def __init__(self, project, **fields):
        import transformers

        from trainer_server.learner import TorchLearner

        install_trl()
        self.project = project
        tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL, chat_template=TEMPLATE)
        tokenizer.chat_template = TEMPLATE
        random_model(settings={"vocab_size": len(tokenizer), "attention_dropout": 0}).save_pretrained("model")
        tokenizer.save_pretrained("model")
        self.template = ChatTemplate(tokenizer, frozenset({tokenizer.eos_token_id}), {}, None)
        self.config = TrainerConfig(model_server="m", sources={}, device="cpu", max_grad_norm=None, **fields)
        self.learner = TorchLearner(self.config, policy_of("model", abilities={"dtype": "float32"}), None)

    def samples_of(self, rows, read_row):
        def episode(chat, reward):
            tokens = transcribe(Transcript(**chat), self.template, 512)
            return Episode(trajectories=[Trajectory(role="policy", reward=reward, payload=tokens)])

        chats = [read_row(row, DatasetOptions(), 50)["transcripts"] for row in rows]
        return mini_batches([list(map(episode, some, (1, -1))) for some in chats], raw, self.config)

    def theirs(self, trainer, rows, **options):
        import torch

        self.learner.finish(self.project.folder / "moved")
        job = {"trainer": trainer, "rows": rows, "options": options, "model": "moved", "reference": "model"}
        self.project.write("job.json", json.dumps(job))
        script = [sys.executable, REPOSITORY / "tests/support/trl_gradients.py"]
        offline = {"PYTHONPATH": os.fspath(TRL_HOME), "HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
        subprocess.run(script, env=self.project.env | offline, check=True)
        return torch.load("trl.pt")


def assert_match(loss, gradient, theirs):
    assert loss == pytest.approx(theirs["loss"], rel=1e-4)
    assert (gradient - theirs["gradient"]).norm() / theirs["gradient"].norm() < 1e-4


def test_sft(project):
    pair = Pair(project, loss="sft")
    rows = [{"messages": talk("Hi", "Hello there.", "And 2 + 2?", "It is 4.")}, {"messages": talk("Hi", "Yes?")}]
    theirs = pair.theirs("sft", rows, assistant_only_loss=True)
    [gradient], metrics = gradients_of(pair.learner, pair.samples_of(rows, read_chat))
    assert_match(metrics["loss"], gradient, theirs)


def test_dpo(project):
    pair = Pair(project, loss="dpo", dpo_beta=0.2)
    replies = [("Hi", "Hello there.", "Go away"), ("And 2 + 2?", "4", "It is five, I think.")]
    rows = [
        {"prompt": talk(asked), "chosen": talk(good, first="assistant"), "rejected": talk(bad, first="assistant")}
        for asked, good, bad in replies
    ]
    samples = pair.samples_of(rows, read_pair)
    pair.learner.update(samples, 1e-3, 0)
    theirs = pair.theirs("dpo", rows, beta=0.2)
    [gradient], metrics = gradients_of(pair.learner, samples)
    assert_match(metrics["loss"], gradient, theirs)


@pytest.mark.parametrize(
    ("ours", "options"),
    [
        (
            {"loss": "gspo", "clip_low": 0.02, "clip_high": 0.03},
            {"importance_sampling_level": "sequence", "loss_type": "grpo", "epsilon": 0.02, "epsilon_high": 0.03},
        ),
        ({"loss": "cispo", "clip_high": 0.005}, {"loss_type": "cispo", "epsilon_high": 1.005}),
    ],
    ids=["gspo", "cispo"],
)
def test_a_policy_loss_away_from_the_sampler(project, ours, options):
    import torch

    pair, chance, samples, rows = Pair(project, **ours), random.Random(0), [], []
    backend, objective = pair.learner.backend, pair.learner.objective
    model, lengths = plain_copy(pair.learner), [1, 2, 3, 5, 8, 4, 6, 7]
    for length in lengths:
        ids, advantage = chance.choices(range(3, 99), k=4 + length), chance.gauss(0, 1)
        sample = TrainingSample(0, ids, list(range(4, len(ids))), [], [1] * length, [advantage] * length)
        old = plain_logprobs(model, sample)[0].tolist()
        weight = 1 / (length * len(lengths) if ours["loss"] == "gspo" else sum(lengths))
        samples.append(replace(sample, logprobs=old, weight=weight))
        tokens = {"prompt_ids": ids[:4], "prompt_mask": [1] * 4, "completion_ids": ids[4:], "prompt": "unused"}
        rows.append(tokens | {"completion_mask": [1] * length, "old_per_token_logps": old, "advantages": [advantage]})

    # The second of two mini-batches, so that some ratios are clipped and some are not.
    first, second = backend.begin_step([samples[::2], samples], objective, 0)
    backend.forward_backward(first, objective)
    backend.optim_step(2e-4)
    theirs = pair.theirs("grpo", rows, **options)
    result = backend.forward_backward(second, objective)
    clipped = result.totals["clip_fraction"]
    assert 0 < clipped.sum < clipped.size
    assert_match(result.loss, torch.cat([one.flatten() for one in backend.weights.gradients()]), theirs)
