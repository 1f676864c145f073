"""What is refused before Tinker is called, and where its address and its key come from."""

import pytest

from ng_core.config.dump import to_yaml
from ng_core.config.load import load_config
from ng_core.config.standalone import loadable_dump
from ng_core.fingerprint import Fingerprint
from ng_core.interop.tinker.access import PUBLIC_URL
from ng_core.protocol.errors import UsageError
from trainer_server.config import TrainerConfig
from trainer_server.start import find_start
from trainer_server.storage.run_folder import RunFolder

RECIPE = "+config_paths=[configs/train_tinker.yaml]"
LOCAL = "http://127.0.0.1:1"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("+trainer.backend=torch", "so write `backend: tinker`"),
        ("+policy_model.responses_api_models.transformers_model={}", "must be a tinker_model"),
        (f"+policy_model.base_url={LOCAL} +trainer.tinker.base_url=public", "the service that the policy samples at"),
        ("+trainer.lora=false", "Tinker trains only LoRA adapters"),
        ("+trainer.lora.alpha=8", "takes no alpha"),
        ("+trainer.lora.target_modules=[q_proj]", "must be all of"),
        ("+trainer.entropy_coefficient=0.1", "needs the whole distribution"),
        ("+trainer.advantage=gae", "needs a value head"),
        ("+trainer.ranks=2", "computes on the service's machines"),
        ("+trainer.weight_sync=http", "only told the path"),
        ("+responses_create_params.temperature=0.7", "only at temperature 1"),
        ("+responses_create_params.top_p=0.9", "can't use top_p or top_k"),
        ("+responses_create_params.tool_choice=required", "takes no grammar"),
        ("+policy_model.weights=tinker://a/b", "set from_checkpoint instead"),
        ("+trainer.tinker.dialect=skyrl_jax +trainer.max_staleness=1", "would undo updates"),
        ("+trainer.tinker.dialect=skyrl_jax +trainer.max_grad_norm=2", "never clips"),
    ],
)
def test_what_tinker_cannot_do(project, arguments, message):
    [error] = load_config([RECIPE, *arguments.split()]).errors
    assert message in str(error)


@pytest.mark.parametrize(
    "argument", ["+policy_model.base_url=''", "+policy_model.base_url=null", "~policy_model.base_url"]
)
def test_a_missing_address_never_means_the_public_service(project, argument):
    assert "policy_model.base_url" in str(load_config([RECIPE, argument]).errors[0])


@pytest.mark.parametrize(
    ("environment_url", "arguments", "of_policy", "of_trainer"),
    [
        (None, "", (PUBLIC_URL, "tml-shell"), (PUBLIC_URL, "tml-shell")),
        (LOCAL, "~policy_model.base_url", (LOCAL, "tml-shell"), (LOCAL, "tml-shell")),
        (None, f"+policy_model.base_url={LOCAL}", (LOCAL, None), (LOCAL, None)),
        (LOCAL, "+policy_model.base_url=public", (PUBLIC_URL, None), (PUBLIC_URL, None)),
        (LOCAL, "+policy_model.api_key=tml-own", (LOCAL, "tml-own"), (LOCAL, "tml-own")),
        (LOCAL, f"+trainer.tinker.base_url={LOCAL}/other", (LOCAL, "tml-shell"), (f"{LOCAL}/other", None)),
    ],
)
def test_a_key_goes_only_where_it_was_meant_to(project, monkeypatch, environment_url, arguments, of_policy, of_trainer):
    monkeypatch.setenv("TINKER_API_KEY", "tml-shell")
    if environment_url:
        monkeypatch.setenv("TINKER_BASE_URL", environment_url)
    config = load_config([RECIPE, *arguments.split()])
    found = (config.servers["policy_model"].valid, config.servers["trainer"].valid.tinker)
    assert [(one.base_url, one.api_key and one.api_key.get_secret_value()) for one in found] == [of_policy, of_trainer]
    assert "tml-" not in to_yaml(loadable_dump(config))


@pytest.mark.parametrize("is_branch", [False, True])
@pytest.mark.parametrize(
    ("file", "backend", "message"),
    [("tinker.json", "torch", "`backend: torch` can't go on"), ("optimizer.pt", "tinker", "was not trained on Tinker")],
)
def test_a_checkpoint_of_another_back_end_is_refused(project, file, backend, message, is_branch):
    run = RunFolder(project.folder / "run")
    run.checkpointer.save_checkpoint(
        {"step": 1, "id": "a", "data": {}, "fingerprint": {}}, lambda to: (to / file).touch()
    )
    fields = {"output_dir": "branch", "from_checkpoint": "run"} if is_branch else {"output_dir": "run"}
    config = TrainerConfig(model_server="m", sources={}, backend=backend, **fields)
    own = RunFolder(config.folder) if is_branch else run
    with pytest.raises(UsageError, match=message):
        find_start(config, own.checkpointer, Fingerprint(), afresh=False)
