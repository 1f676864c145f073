"""On-policy distillation, through the real mesh."""

from statistics import fmean

import pytest

from tests.support.models import SMOL
from tests.support.training import held_out, start_training, step_rows, write_task


def with_teacher(project, student, folder, **fields):
    config = write_task(project, student, **fields)
    config["teacher"] = {"responses_api_models": {"transformers_model": {"model_name": str(folder)}}}
    project.write("mesh.yaml", config)


def save_expert(guesser, folder):
    import torch
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(guesser)
    model = transformers.AutoModelForCausalLM.from_pretrained(guesser)
    ids = torch.tensor([tokenizer.encode(f"user say {c}<end>assistant {c}<end>") for c in ("red", "green", "blue")])
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3)
    for _ in range(30):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@pytest.mark.training
def test_a_student_learns_from_its_teacher_alone_under_a_replayed_top_p(project, guesser):
    fields = {"sources": {"agent": {"teacher": "teacher"}}, "reward_coefficient": 0, "group_size": 1}
    fields |= {"groups_per_step": 24, "responses_create_params": {"top_p": 0.95}}
    with_teacher(project, guesser, save_expert(guesser, project.folder / "expert"), max_steps=15, **fields)
    start_training(project).ends_with(0)
    rows = step_rows(project)
    divergences = [row["agent/teacher_kl"] for row in rows]
    assert fmean(divergences[-3:]) < fmean(divergences[:3]) / 3
    assert all(row["logprob_abs_diff"] < 1e-4 for row in rows)
    before, after = held_out(project).values()
    assert before < 0.6 < 0.75 < after


@pytest.mark.slow
def test_a_teacher_with_another_vocabulary_is_refused_at_the_start(project, guesser):
    with_teacher(project, guesser, SMOL, teacher="teacher")
    assert "'teacher' has another vocabulary than 'model'" in start_training(project).ends_with(2).stderr
    assert held_out(project) == {}
