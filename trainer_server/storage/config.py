"""The trainer's fields that say where a run is kept, and how much of it."""

from pathlib import Path
from typing import Annotated, Literal

from pydantic import Field

from ng_core.config.schema import Count, Operational, Section, Whole


class StorageConfig(Section):
    output_dir: Annotated[str | None, Operational] = Field(
        default=None, description="The run's folder. If unset, `results/<experiment_name>/<trial_name>`."
    )
    experiment_name: Annotated[str, Operational] = Field(
        default="training",
        description="Names the folder under `results/` when there is no `output_dir`, and a hosted tracker's project.",
    )
    trial_name: Annotated[str, Operational] = Field(
        default="trial",
        description="Names the run's folder within its experiment's, and the run in a hosted tracker.",
    )
    from_checkpoint: Annotated[str | None, Operational] = Field(
        default=None,
        description="Starts a new run at another's checkpoint, with its weights, optimizer, step and position in the "
        "data. A run's folder stands for its newest checkpoint.",
    )
    overwrite: Annotated[bool, Operational] = Field(
        default=False,
        description="Discards the run in the folder and starts again, instead of resuming it. Only what a run has "
        "written is deleted.",
    )
    check: Annotated[bool, Operational] = Field(
        default=False,
        description="Instead of training, tries one rollout for each source, one update that changes nothing and one "
        "weight sync, in the run's `check/` folder.",
    )
    save_every: Annotated[Count, Operational] = Field(
        default=10,
        description="Steps between checkpoints. One is also written at the last step, and when the run is stopped or "
        "fails between two updates.",
    )
    keep_last: Annotated[Count, Operational] = Field(
        default=2,
        description="How many of the newest checkpoints are kept. Without LoRA each takes 12 bytes a parameter.",
    )
    save_episodes: Annotated[Whole | Literal["all"], Operational] = Field(
        default=16,
        description="How many rollouts of each step are written to `episodes/`. A validation's are all written, unless "
        "this is 0. With `feedback` it is 0 unless you set it, because they hold users' text.",
    )

    @property
    def folder(self) -> Path:
        folder = Path(self.output_dir or Path("results", self.experiment_name, self.trial_name)).expanduser()
        return folder / "check" if self.check else folder
