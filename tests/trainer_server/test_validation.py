import pytest

from tests.support.training import held_out, lines, start_training, write_task

pytestmark = pytest.mark.training


def test_large_rows_are_not_all_held_in_memory(project, guesser):
    write_task(project, guesser, max_steps=1, num_samples_in_parallel=8)
    project.write("validation.jsonl", [{"prompt": "say red", "colour": "red", "notes": "x" * 2_000_000}] * 120)

    def peak_gb(folder, *overrides):
        start_training(project, f"+output_dir={folder}", *overrides).ends_with(0)
        return max(row.get("peak_memory_gb", 0) for row in lines(project.folder / folder / "metrics.jsonl"))

    with_few_rows = peak_gb("few", "+trainer.validation_limit=8")
    assert 0 < peak_gb("run") < with_few_rows + 0.1
    assert set(held_out(project)) == {0, 1}
