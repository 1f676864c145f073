"""lm-eval's log-likelihoods from our Completions API are those of its own transformers back end."""

import pytest

from tests.support.catalogues import interpreter_with
from tests.support.clients.offline import offline_project
from tests.support.models import SMOL
from tests.support.training import lines

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

QUESTIONS = [
    {"question": "The capital of Norway is", "choices": ["Oslo", "Lima", "a small town on the moon"], "label": 0},
    {"question": "Question: What is 2 + 2?\nAnswer:", "choices": ["5", "4", "twenty-two"], "label": 1},
    {"question": "In Zürich, a café serves", "choices": ["crème brûlée", "寿司 🍣", "coffee"], "label": 2},
    {"question": "one, two, three, four, five,", "choices": ["six", "six, seven, eight", "nine"], "label": 0},
]
TEXTS = [
    {"text": "The river rose in the night, and by morning the lower fields were under water."},
    {"text": "def add(a, b):\n    return a + b\n\n\nprint(add(1, 2))\n"},
    {"text": " ".join(f"On day {day} it was {day * 7 % 23} degrees in Oslo." for day in range(1, 21))},
]
TASKS = {
    "choices": (
        QUESTIONS,
        {
            "output_type": "multiple_choice",
            "doc_to_text": "question",
            "doc_to_choice": "choices",
            "doc_to_target": "label",
        },
    ),
    "texts": (TEXTS, {"output_type": "loglikelihood_rolling", "doc_to_text": "", "doc_to_target": "text"}),
}


def save_smol(folder):
    import transformers

    transformers.AutoModelForCausalLM.from_pretrained(SMOL, dtype="float32").save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(SMOL).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    interpreter_with("lm_eval")
    folder = tmp_path_factory.mktemp("lm_eval")
    save_smol(folder / "smol")
    with offline_project(folder) as project:
        for name, (rows, task) in TASKS.items():
            files = {"data_files": {"test": str(project.write(f"{name}.jsonl", rows))}}
            dataset = {"dataset_path": "json", "dataset_kwargs": files, "test_split": "test"}
            project.write(f"tasks/{name}.yaml", {"task": name, **dataset, **task})
        yield project


def evaluate(project, output, *arguments):
    """The log-likelihood of each choice and each text, and whether each choice is the greedy continuation."""
    tasks = ("--tasks", ",".join(TASKS), "--include_path", "tasks")
    program = interpreter_with("lm_eval").with_name("lm_eval")
    project.start(program, *arguments, *tasks, "--log_samples", "--output_path", output).ends_with(0, 900)

    def replies(task):
        [path] = (project.folder / output).rglob(f"samples_{task}_*.jsonl")
        return [reply for sample in lines(path) for reply in sample["filtered_resps"]]

    choices = replies("choices")
    loglikelihoods = [float(value) for value, _ in choices] + [float(value) for value in replies("texts")]
    return loglikelihoods, [is_greedy for _, is_greedy in choices]


@pytest.fixture(scope="module")
def from_transformers(project):
    return evaluate(project, "hf", "--model", "hf", "--model_args", "pretrained=smol", "--device", "cpu")


@pytest.fixture(scope="module")
def completions_url(project):
    running = project.start_mesh({"model": {"responses_api_models": {"transformers_model": {"model_name": "smol"}}}})
    return f"{running.url('model')}/v1/completions"


@pytest.mark.parametrize("batch_size", ["1", "4"])
def test_log_likelihoods_match_its_transformers_back_end(project, from_transformers, completions_url, batch_size):
    model = ("--model", "local-completions", "--model_args", f"model=smol,base_url={completions_url}")
    loglikelihoods, is_greedy = evaluate(project, f"batches_of_{batch_size}", *model, "--batch_size", batch_size)
    expected, expected_greedy = from_transformers
    assert len(expected) == 15
    print("largest difference:", max(abs(ours - theirs) for ours, theirs in zip(loglikelihoods, expected, strict=True)))
    assert loglikelihoods == pytest.approx(expected, abs=1e-3)
    assert is_greedy == expected_greedy
    assert set(is_greedy) == {"True", "False"}
