import shlex

import pytest

from ng_cli.slurm.job import arguments_in_job
from ng_cli.slurm.script import Submission, seconds_in
from ng_core.protocol.errors import UsageError
from tests.support.project import mesh


@pytest.mark.parametrize(
    ("time", "seconds"),
    [("90", 5400), ("2:30", 150), ("1:02:03", 3723), ("1-2", 93600), ("1-0:30", 88200), ("UNLIMITED", None)],
)
def test_time_limits(time, seconds):
    assert seconds_in(time) == seconds


@pytest.mark.parametrize(
    ("options", "lead"), [([], 300), (["--time=4:00:00"], 300), (["-t", "8"], 120), (["--time-min=1"], 300)]
)
def test_a_short_job_is_warned_later(options, lead):
    assert f"--signal=B:USR1@{lead}\n" in Submission.of([*options, "ng_train"]).script("python", None)


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["--nodes=2", "ng_trian"], "name the command"),
        (["+seed=1", "ng_train"], "settings go after ng_train"),
        (["--comment=a\nb", "ng_train"], "line break"),
        (["--signal=TERM", "ng_train"], "--seconds-to-save"),
        (["--array=0-3", "ng_train"], "use ng_sweep"),
        (["-D", "/tmp", "ng_train"], "submit from the other one"),
        (["--export=ALL,A=1,HF_TOKEN=x", "ng_train"], "set HF_TOKEN in your shell"),
        (["--time=3", "ng_train"], "over half of --time=3"),
    ],
)
def test_refusals(words, message):
    with pytest.raises(UsageError, match=message):
        Submission.of(words).script("python", 100)


def test_a_requeued_job_never_overwrites():
    given = ["+trainer.overwrite=true", "+seed=1"]
    assert arguments_in_job("ng_train", given, nodes=1, restarts=0) == given
    assert arguments_in_job("ng_train", given, nodes=1, restarts=1) == ["+seed=1", "+overwrite=false"]


def test_the_config_is_checked_before_it_is_queued(project):
    project.write("mesh.yaml", mesh())
    command = ["ng_run", "+config_paths=[mesh.yaml]", "+model.replies=['$(touch x)']"]
    command.append("+cluster.component_placement.model=0-15")
    script = project.run("ng_slurm", "-N", "2", "--dry-run", "--comment=two words", *command).stdout.splitlines()
    assert script[-2] == "#SBATCH -N 2 '--comment=two words'"
    assert shlex.split(script[-1])[-4:] == command
    assert "max_steps" in project.run("ng_slurm", *command, "+agent.max_step=1", status=2).stderr
    for prefix in ("+", ""):
        secret = project.run("ng_slurm", "--dry-run", *command, f"{prefix}policy_api_key=sk-0123456789abcdef", status=2)
        assert "holds a secret" in secret.stderr and "0123456789" not in secret.output
