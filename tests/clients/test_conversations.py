"""Each real client calls a tool and gets a structured answer, as a `python_agent` under a rollout's URL."""

from dataclasses import dataclass

import pytest

from ng_core.protocol.episode import Episode
from tests.support.catalogues import interpreter_with
from tests.support.clients.offline import offline_project
from tests.support.clients.pupil import save_pupil
from tests.support.clients.weather import ANSWER, REPORT, get_weather
from tests.support.models import SMOL
from tests.support.project import REPOSITORY, request

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

CLIENTS = REPOSITORY / "tests/support/clients"
DELIVERIES = ("whole", "streamed")
APIS = ("chat", "responses", "messages")
LITELLM_PROVIDERS = ("openai", "openai/responses", "anthropic")
INSPECT_PROVIDERS = ("openai", "openai-api/rollmesh", "anthropic")


@dataclass(frozen=True)
class Case:
    client: str
    # A function in the client's file, and what it takes after the URL.
    conversation: str
    arguments: tuple[str, ...] = ()

    @property
    def has_a_tool(self):
        return "tools" in self.conversation or self.conversation == "code"

    @property
    def asks_for_a_report(self):
        return self.conversation.endswith("report")

    def __str__(self):
        return "-".join([self.client, self.conversation, *self.arguments])


CASES = [
    *(Case("openai", f"{api}_tools", (delivery,)) for api in ("chat", "responses") for delivery in DELIVERIES),
    Case("openai", "responses_tools_by_id"),
    Case("openai", "chat_report"),
    Case("openai", "responses_report"),
    *(Case("anthropic", "tools", (delivery,)) for delivery in DELIVERIES),
    Case("anthropic", "report"),
    *(Case("litellm", "tools", (provider, delivery)) for provider in LITELLM_PROVIDERS for delivery in DELIVERIES),
    *(Case("litellm", "report", (provider,)) for provider in LITELLM_PROVIDERS),
    *(Case("langchain", "tools", (api, delivery)) for api in (*APIS, "responses_by_id") for delivery in DELIVERIES),
    *(Case("langchain", conversation, (api,)) for conversation in ("report", "tools_and_report") for api in APIS),
    *(Case("pydantic_ai", "tools", (api, delivery)) for api in APIS for delivery in DELIVERIES),
    *(Case("pydantic_ai", "tools_and_report", (api,)) for api in APIS),
    # Through Anthropic's API, it offers native output only for models whose names it knows.
    *(Case("pydantic_ai", "report", (api,)) for api in ("chat", "responses")),
    *(Case("smolagents", "tools", (delivery,)) for delivery in DELIVERIES),
    *(Case("smolagents", "code", (form,)) for form in ("tags", "json")),
    *(
        Case("inspect", conversation, (provider,))
        for conversation in ("tools", "report")
        for provider in INSPECT_PROVIDERS
    ),
]
# This prompt holds a call's random id. From only a few, a tiny model would learn to depend on it.
MORE_LESSONS = [Case("smolagents", "tools", ("whole",))] * 24


def play_all(folder, model, cases):
    """Each case's scored row with its episode, or its error."""
    python = interpreter_with("clients")
    agent = {
        "function": f"{CLIENTS / 'agent.py'}:converse",
        "python": str(python),
        "model_server": "model",
        "timeout": 120,
    }
    config = {"model": {"responses_api_models": model}, "agent": {"responses_api_agents": {"python_agent": agent}}}
    with offline_project(folder) as project:
        url = f"{project.start_mesh(config).url('agent')}/run?episode=true"
        greedy = {"responses_create_params": {"input": "unused", "temperature": 0}}
        return [request(url, vars(case) | greedy, timeout=300).json for case in cases]


def sequences_of(played):
    [trajectory] = Episode.model_validate(played["episode"]).trajectories
    return trajectory.sequences


@pytest.fixture(scope="module")
def tokenizer():
    import transformers

    return transformers.AutoTokenizer.from_pretrained(SMOL)


@pytest.fixture(scope="module")
def taught(tmp_path_factory, tokenizer):
    """SmolLM2 makes no valid call unaided, so the clients first talk to a model that is scripted."""
    description = save_pupil(tmp_path_factory.mktemp("untrained"), tokenizer)
    teacher = {"entrypoint": f"{CLIENTS / 'teacher.py'}:Teacher", "model_name": str(description)}
    return play_all(tmp_path_factory.mktemp("teacher"), {"teacher": teacher}, CASES + MORE_LESSONS)


@pytest.fixture(scope="module")
def played(taught, tmp_path_factory, tokenizer):
    """The same conversations with the embedded model, which has learnt the scripted replies."""
    sequences = [sequence for row in taught if "episode" in row for sequence in sequences_of(row)]
    pupil = save_pupil(tmp_path_factory.mktemp("pupil"), tokenizer, sequences)
    rows = play_all(tmp_path_factory.mktemp("embedded"), {"transformers_model": {"model_name": str(pupil)}}, CASES)
    return dict(zip(CASES, rows, strict=True))


@pytest.mark.parametrize("case", CASES, ids=str)
def test_a_conversation_with_the_embedded_model(case, taught, played, tokenizer):
    assert "error" not in taught[CASES.index(case)]
    assert "error" not in played[case]
    assert played[case]["said"] == (REPORT.model_dump() if case.asks_for_a_report else ANSWER)
    sequences = sequences_of(played[case])
    turns = [turn for sequence in sequences for turn in sequence.turns]
    assert len(turns) == (2 if case.has_a_tool else 1)
    # smolagents writes its own account of each step in the place of the model's reply.
    assert len(sequences) == (len(turns) if case.client == "smolagents" else 1)
    assert (get_weather("Oslo") in tokenizer.decode(sequences[-1].ids)) == case.has_a_tool
    if case.asks_for_a_report:
        assert turns[-1].grammar
