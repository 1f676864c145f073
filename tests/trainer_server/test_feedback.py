"""A scripted user asks the policy for completions and tells the trainer which were accepted."""

import itertools
import os
import random
import re
import resource
import shutil
import signal
import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path
from statistics import fmean

import openai
import pytest

from ng_core.config.load import load_config
from tests.support.neighbour import as_neighbour
from tests.support.project import free_port, request, wait_for
from tests.support.training import COLOURS, lines, step_rows

RECIPE = "+config_paths=[configs/train_feedback.yaml]"
pytestmark = pytest.mark.filterwarnings("ignore:deprecated")  # OpenAI's client on the Completions API.
SAVE_EPISODES = "+trainer.save_episodes=16"
STORED = Path(__file__).with_name("format_1")


class User:
    """It never retries, so any failed request fails the test."""

    def __init__(self, project, model, *arguments):
        ports = free_port(), free_port()
        self.policy, self.trainer = (f"http://127.0.0.1:{port}" for port in ports)
        where = f"+policy_model.port={ports[0]}", f"+trainer.port={ports[1]}", "+output_dir=run"
        self.run = project.start("ng_train", RECIPE, f"+policy_model.model_name={model}", *where, *arguments)
        wait_for(lambda: f"Ask for completions at {self.policy}/v1" in self.run.stdout or self.run.process.poll(), 240)
        assert self.run.process.poll() is None, self.run.output
        self.client = openai.OpenAI(base_url=f"{self.policy}/v1", api_key="unused", max_retries=0)

    def complete(self, prompt="user say red<end>assistant", **more):
        return self.client.completions.create(**{"model": "any", "prompt": prompt, "max_tokens": 2} | more)

    def report(self, path="/feedback", **body):
        return request(self.trainer + path, body)

    def status(self):
        return request(f"{self.trainer}/status").json

    def process(self, port):
        listening = (p for p in self.run.descendants() if any(c.laddr.port == port for c in p.net_connections()))
        return next(listening)


def port_of(url):
    return int(url.rpartition(":")[2])


def stored_reports(project):
    with closing(sqlite3.connect(project.folder / "run/feedback.sqlite")) as db:
        return [id for (id,) in db.execute("SELECT id FROM reports ORDER BY number")]


def trained_on(project):
    files = sorted((project.folder / "run/episodes").glob("step_*"), key=lambda path: int(path.stem[5:]))
    return [row for file in files for row in lines(file)]


@pytest.fixture(scope="module")
def infiller(guesser, tmp_path_factory):
    """The guesser, with Qwen's tokens for a gap."""
    import transformers

    folder = tmp_path_factory.mktemp("infiller")
    tokenizer = transformers.AutoTokenizer.from_pretrained(guesser)
    tokenizer.add_tokens(["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"])
    model = transformers.AutoModelForCausalLM.from_pretrained(guesser)
    model.resize_token_embeddings(len(tokenizer))
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ("+policy_model.keep_completions=0", "set +policy_model.keep_completions=10000"),
        ("+trainer.advantage=grpo", "a report stands alone"),
        ("+trainer.feedback.reports_per_step=1", "must be at least 2"),
        ("+trainer.mini_batches=17", "more than reports_per_step"),
        ("+trainer.max_staleness=1", "max_staleness: is about rollouts"),
        ("+train_fpath=tasks.jsonl", "is about rollouts"),
        ("+check=true", "is about rollouts"),
        ("+policy_model.fim_template='{prefix}'", "must hold {prefix} and {suffix}"),
    ],
)
def test_impossible_settings(project, argument, message):
    project.write("tasks.jsonl", [{"prompt": "Hi"}])
    [error] = load_config([RECIPE, argument]).errors
    assert message in str(error)


@pytest.mark.training
def test_the_editors_token_only_samples_and_reports(project, guesser):
    user = User(project, guesser)
    token = request(f"{user.trainer}/feedback_token").json["token"]
    editor = {"Authorization": f"Bearer {token}"}
    ask = {"prompt": "user say red<end>assistant", "max_tokens": 2}
    assert as_neighbour(f"{user.policy}/v1/completions", ask).status == 401
    assert as_neighbour(f"{user.trainer}/stop", {}).status == 401
    for path in ("/feedback", "/api/training/submit"):
        id = as_neighbour(f"{user.policy}/v1/completions", ask, editor).json["id"]
        assert as_neighbour(user.trainer + path, {"id": id, "accepted": True}, editor).json["status"] == "submitted"

    opened = set()
    for url in (user.policy, user.trainer):
        for path, methods in request(f"{url}/openapi.json").json["paths"].items():
            if "{signature}" in path:
                continue
            # The owner's own connection, as through a tunnel, adds nothing to this token.
            for call, method in itertools.product((as_neighbour, request), methods):
                if call(url + path.format(id="x"), {}, editor, method=method.upper()).status != 403:
                    opened.add(path)
    sampling = {"/v1/completions", "/v1/chat/completions", "/v1/responses", "/v1/model_response", "/v1/models"}
    sampling |= {"/v1/messages", "/v1/messages/count_tokens"}
    assert opened == {*sampling, "/feedback", "/api/training/submit", "/health"}
    assert user.status()["state"] == "sampling"
    assert token not in user.run.output


@pytest.mark.training
def test_acceptance_rises_and_no_request_fails_while_weights_are_swapped(project, guesser):
    user = User(project, guesser, "+trainer.learning_rate=2e-3", "+trainer.feedback.reports_per_step=48")

    def work(seed):
        rng, accepted = random.Random(seed), []
        while (status := user.status())["step"] < 20:
            colour = rng.choice(COLOURS)
            reply = user.complete(f"user say {colour}<end>assistant")
            # Requests go on all the time, but a backlog would only put off the learning.
            if status["reports_waiting"] < 64:
                accepted.append(reply.choices[0].text.strip() == colour)
                assert user.report(id=reply.id, accepted=accepted[-1]).json["status"] == "submitted"
        return accepted

    with ThreadPoolExecutor(4) as threads:
        reports = sum(map(len, threads.map(work, range(4))))
    rates = [row["acceptance_rate"] for row in step_rows(project)]
    assert fmean(rates[:2]) < 0.65 and fmean(rates[-3:]) > 0.85, rates
    assert step_rows(project)[0]["logprob_abs_diff"] < 1e-4
    assert len(stored_reports(project)) == reports
    assert not (project.folder / "run/episodes").exists()


@pytest.mark.training
def test_every_kind_of_completion_and_report(project, infiller):
    user = User(
        project, infiller, SAVE_EPISODES, "+trainer.feedback.reports_per_step=6", "+policy_model.keep_completions=4"
    )
    expired = user.complete().id

    gap = user.complete("say", suffix="blue", logprobs=0)
    assert user.report(id=gap.id, reward=0.25, accepted=True).json == {
        "status": "submitted",
        "id": gap.id,
        "choice": 0,
        "reward": 0.25,
    }
    chat = user.client.chat.completions.create(model="any", messages=[{"role": "user", "content": "say"}], n=2)
    assert "say with 'choice' which" in user.report(id=chat.id, accepted=True).text
    assert [user.report(id=chat.id, choice=n, accepted=bool(n)).json["reward"] for n in (0, 1)] == [0, 1]
    assert user.report(id=chat.id, accepted=True).status == 400
    with user.complete(stream=True, max_tokens=200, temperature=100) as stream:
        streamed = next(stream).id
    assert user.report(id=streamed, reward=-1).status == 200
    plain = user.complete("user say green<end>assistant")
    rlinf = {"prompt": "user say green<end>assistant", "completion": plain.choices[0].text, "metadata": {"a": 1}}
    with ThreadPoolExecutor(8) as threads:
        replies = list(threads.map(lambda _: user.report("/api/training/submit", **rlinf, accepted=True), range(8)))
    assert sorted(reply.json["status"] for reply in replies) == ["duplicate"] * 7 + ["submitted"]

    greedy, cut = user.complete(temperature=0).id, user.complete(top_p=0.5).id
    for body, status, message in [
        ({"id": expired, "accepted": True}, 404, "is unknown or has expired"),
        ({"id": "cmpl-1", "accepted": True}, 404, "is unknown or has expired"),
        (rlinf | {"completion": "never said", "accepted": True}, 404, "with this prompt and text"),
        ({"id": greedy, "accepted": True}, 422, "at temperature 0"),
        ({"id": cut, "accepted": True}, 422, "top_p and top_k"),
        ({"id": plain.id}, 400, "give 'accepted', or a 'reward'"),
        ({"accepted": True}, 400, "give the completion's 'id'"),
        ({"id": plain.id, "reward": float("nan")}, 400, "reward"),
    ]:
        reply = user.report(**body)
        assert (reply.status, message in reply.json["error"]["message"]) == (status, True), reply.text
    # The model server has dropped it by now, and the first report stands.
    assert user.report(id=gap.id, accepted=False).json == {
        "status": "duplicate",
        "id": gap.id,
        "choice": 0,
        "reward": 0.25,
    }
    assert (user.status()["step"], user.status()["reports_waiting"]) == (0, 5)

    request(f"{user.trainer}/pause", {})
    assert user.report(id=user.complete().id, accepted=False).status == 200
    wait_for(lambda: user.status()["state"] == "paused")
    assert (user.status()["step"], user.status()["reports_waiting"]) == (0, 6)
    request(f"{user.trainer}/resume", {})
    [row] = wait_for(lambda: step_rows(project))
    assert (row["scored"], row["acceptance_rate"], row["logprob_abs_diff"] < 1e-4) == (6, 0.6, True)
    rows = trained_on(project)
    assert [row["reward"] for row in rows] == [0.25, 0, 1, -1, 1, 0]
    prompt = rows[0]["responses_create_params"]["input"]
    assert prompt.split() == ["<|fim_prefix|>", "say", "<|fim_suffix|>", "blue", "<|fim_middle|>"]
    [sequence] = rows[0]["episode"]["trajectories"][0]["payload"]["sequences"]
    assert sequence["logprobs"] == [0] * 5 + gap.choices[0].logprobs.token_logprobs


@pytest.mark.training
def test_acknowledged_reports_outlive_kills_and_a_full_disk_and_count_once(project, guesser):
    user = User(
        project, guesser, "+trainer.feedback.reports_per_step=4", "+trainer.save_every=2", "+max_steps=4", SAVE_EPISODES
    )
    acknowledged = []

    def report(count):
        for _ in range(count):
            acknowledged.append(user.complete().id)
            assert user.report(id=acknowledged[-1], accepted=len(acknowledged) % 2).json["status"] == "submitted"

    def kill_the_trainer():
        (trainer := user.process(port_of(user.trainer))).kill()
        wait_for(lambda: not trainer.is_running())

    with pytest.raises(openai.BadRequestError, match="'suffix' needs a model with fill-in-the-middle tokens"):
        user.complete(suffix="red")
    report(3)
    trainer, refused = user.process(port_of(user.trainer)), user.complete().id
    limits = trainer.rlimit(resource.RLIMIT_FSIZE)
    trainer.rlimit(resource.RLIMIT_FSIZE, (1, limits[1]))
    assert user.report(id=refused, accepted=True).json["error"]["type"] == "storage_failed"
    trainer.rlimit(resource.RLIMIT_FSIZE, limits)
    kill_the_trainer()  # Before any checkpoint.
    report(10)
    wait_for(lambda: user.status()["step"] == 3 and len(step_rows(project)) == 3)
    os.kill(user.process(port_of(user.policy)).pid, signal.SIGKILL)
    kill_the_trainer()  # A step after its checkpoint, with one report waiting.
    assert [user.report(id=id, accepted=True).json["status"] for id in acknowledged] == ["duplicate"] * 13
    report(3)
    user.run.ends_with(0)
    assert "resuming from run/checkpoints/step_2" in user.run.output
    assert [row["response"]["id"] for row in trained_on(project)] == stored_reports(project) == acknowledged
    assert [row["step"] for row in step_rows(project)] == [1, 2, 3, 4]


@pytest.mark.training
def test_reports_of_format_1_are_learnt_from_but_only_by_their_own_model(project):
    for name in ("guesser", "other"):
        shutil.copytree(STORED / "guesser", project.folder / name)
    (project.folder / "run").mkdir()
    shutil.copy(STORED / "feedback.sqlite", project.folder / "run")
    arguments = RECIPE, "+output_dir=run", "+max_steps=1", "+trainer.feedback.reports_per_step=4"
    arguments += f"+policy_model.port={free_port()}", f"+trainer.port={free_port()}"
    refusal = project.run("ng_train", *arguments, "+policy_model.model_name=other", status=2).stderr
    assert re.search("has tokens of '.*guesser', not of '.*other'", refusal)
    project.run("ng_train", *arguments, "+policy_model.model_name=guesser")
    [row] = step_rows(project)
    assert (row["acceptance_rate"], row["logprob_abs_diff"] < 1e-4) == (0.5, True)


@pytest.mark.slow
@pytest.mark.timeout(1200)
def test_the_shipped_recipe_teaches_a_real_model_its_users_taste_in_quotes(project):
    user, rng = User(project, "HuggingFaceTB/SmolLM2-135M-Instruct"), random.Random(0)
    names = ["name", "title", "path", "host", "label", "message", "mode", "prefix", "encoding", "city", "colour"]

    def work(_):
        reply = user.complete(f"# settings.py\ndefault_{rng.choice(names)} =", max_tokens=1)
        assert user.report(id=reply.id, accepted=reply.choices[0].text.startswith(" '")).status == 200

    with ThreadPoolExecutor(8) as threads:
        for step in range(15):
            list(threads.map(work, range(16)))
            wait_for(lambda step=step: user.status()["step"] >= step, 300)
    rates = [row["acceptance_rate"] for row in step_rows(project)]
    print("acceptance by step:", rates)
    assert fmean(rates[:3]) + 0.3 < fmean(rates[-3:]), rates
