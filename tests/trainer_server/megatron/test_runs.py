"""Whole runs on Megatron through the mesh."""

import pytest

from tests.support.training import held_out, start_training, step_rows, write_task

pytestmark = [pytest.mark.megatron, pytest.mark.slow]


def with_two_layers(guesser, folder):
    """The same model with two key-value heads and a second layer that starts idle, so that it can be split."""
    import torch
    import transformers

    one = transformers.AutoModelForCausalLM.from_pretrained(guesser)
    config = transformers.AutoConfig.from_pretrained(guesser, num_hidden_layers=2, num_key_value_heads=2)
    torch.manual_seed(0)
    two = transformers.AutoModelForCausalLM.from_config(config)
    state = {
        name: t.repeat(2, 1) if "k_proj" in name or "v_proj" in name else t for name, t in one.state_dict().items()
    }
    two.load_state_dict(state, strict=False)
    for matrix in (two.model.layers[1].self_attn.o_proj, two.model.layers[1].mlp.down_proj):
        torch.nn.init.zeros_(matrix.weight)
    two.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(guesser).save_pretrained(folder)
    return folder


@pytest.mark.timeout(1200)
def test_reward_rises_and_the_run_resumes_under_another_layout(project, guesser, on_a_cpu):
    import transformers

    model = with_two_layers(guesser, project.folder / "model")
    layout = {"tensor_parallel": 2, "pipeline_parallel": 2}
    write_task(project, model, backend="megatron", megatron=layout, ranks=4, max_steps=15, learning_rate=1e-3)
    project.env |= on_a_cpu
    start_training(project).ends_with(0)
    alone = ("+trainer.ranks=1", "+trainer.megatron.tensor_parallel=1", "+trainer.megatron.pipeline_parallel=1")
    assert (
        "resuming from run/checkpoints/step_15" in start_training(project, "+max_steps=30", *alone).ends_with(0).stderr
    )

    rows = step_rows(project)
    assert [row["step"] for row in rows] == list(range(1, 31))
    assert all(row["logprob_abs_diff"] < 1e-4 for row in rows)
    rewards = held_out(project)
    print(rewards)
    assert rewards[15] > rewards[0] + 0.2 and rewards[30] > 0.85
    transformers.AutoModelForCausalLM.from_pretrained(project.folder / "run/final")


def test_without_a_gpu_it_says_so(project, guesser):
    write_task(project, guesser, backend="megatron", device="cpu")
    assert "Megatron computes only on NVIDIA GPUs" in start_training(project).ends_with(2).stderr
