import pytest

from tests.support.training import held_out, start_training, write_task

pytestmark = pytest.mark.training
# The trainer calls it after the first validation.
NOTES_THE_PEAK = """
    import pathlib, resource

    def advantage(returns, tokens):
        pathlib.Path("peak_kb").write_text(str(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss))
        return returns
"""


@pytest.mark.slow
def test_large_rows_are_not_all_held_in_memory(project, guesser):
    project.write("peak.py", NOTES_THE_PEAK)
    write_task(project, guesser, max_steps=1, num_samples_in_parallel=8, advantage="peak.py:advantage")
    project.write("validation.jsonl", [{"prompt": "say red", "colour": "red", "notes": "x" * 2_000_000}] * 120)

    def peak_gb(folder, *overrides):
        start_training(project, f"+output_dir={folder}", *overrides).ends_with(0)
        return int((project.folder / "peak_kb").read_text()) / 1e6

    with_few_rows = peak_gb("few", "+trainer.validation_limit=8")
    assert peak_gb("run") < with_few_rows + 0.1
    assert set(held_out(project)) == {0, 1}
