"""The page for users of other systems names only fields that exist."""

import re

from pydantic import BaseModel

from models_servers.transformers_model.app import TransformersModel
from ng_core.config.model_errors import nested_model
from tests.support.project import REPOSITORY
from trainer_server.config import TrainerConfig


def has_field(model: type[BaseModel] | None, dotted: str) -> bool:
    for name in dotted.split("."):
        if model is None or name not in model.model_fields:
            return False
        model = nested_model(model.model_fields[name].annotation)
    return True


def test_every_field_of_the_trainer_and_the_policy_exists():
    rows = [line for line in (REPOSITORY / "docs/migrating.md").read_text().splitlines() if line.startswith("| ")]
    ours = " ".join(row.split(" | ")[1] for row in rows)
    models = {"trainer": TrainerConfig, "policy_model": TransformersModel.config_type()}
    named = re.findall(r"`(trainer|policy_model)\.([\w.]+)", ours)
    assert len(named) > 100
    # A request's parameters are open-ended.
    checked = [(key, field) for key, field in named if not field.startswith("responses_create_params.")]
    assert [(key, field) for key, field in checked if not has_field(models[key], field)] == []
