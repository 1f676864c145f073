"""OpenVLA's and OpenVLA-OFT's own code writes a checkpoint, we train it, and that code runs our `final/`."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import numpy
import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers, processors

from ng_core.modeling.vla.loading import load_policy
from tests.support.catalogues import interpreter_with
from tests.support.vla import SPACES, blueprint_of, chance_for, observations, report_of, seen_by, transitions
from trainer_server.config import TrainerConfig
from trainer_server.learner import TorchLearner

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]
REPOSITORIES = {
    "OPENVLA_CHECKOUT": "openvla/openvla",
    "OPENVLA_OFT_CHECKOUT": "moojink/openvla-oft",
    "OFT_TRANSFORMERS_CHECKOUT": "moojink/transformers-openvla-oft",
}


def theirs(family, command, folder, asked=None):
    for variable, repository in REPOSITORIES.items():
        if variable not in os.environ:
            pytest.skip(f"set {variable} to a clone of {repository}")
    fork = {"PYTHONPATH": os.environ["OFT_TRANSFORMERS_CHECKOUT"] + "/src"} if family == "openvla_oft" else {}
    script = Path(__file__).with_name("with_openvla.py")
    words = [interpreter_with("openvla", with_rollmesh=False), script, os.environ[f"{family.upper()}_CHECKOUT"]]
    options = {"input": json.dumps(asked), "text": True, "env": os.environ | fork | {"HF_HUB_OFFLINE": "1"}}
    return subprocess.run([*words, command, folder], stdout=subprocess.PIPE, check=True, **options).stdout


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    folder = tmp_path_factory.mktemp("published")
    theirs("openvla", "make", folder)
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    pieces += [*(f"unused{n}" for n in range(len(pieces), 29871)), "▁"]
    tokenizer = Tokenizer(models.BPE({piece: n for n, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    # As Llama's was written, so that the old library reads it.
    (folder / "tokenizer.json").write_text(tokenizer.to_str().replace('"ignore_merges":false,', ""))
    yield folder
    shutil.rmtree(folder)


@pytest.mark.parametrize(("family", "chunk_size"), [("openvla", 1), ("openvla_oft", 8)])
def test_our_likeliest_actions_are_theirs_after_an_update(published, tmp_path, family, chunk_size):
    spaces = SPACES.model_copy(update={"action_size": 7})
    blueprint = blueprint_of(family, model_name=str(published), spaces=spaces, chunk_size=chunk_size)
    policy = load_policy(blueprint, torch.float32)
    table = observations(3)

    @torch.no_grad()
    def likeliest(policy):
        return policy.act(seen_by(policy, table), chance_for(policy, 3), explores=False)["action"].numpy()

    before = likeliest(policy)
    batches = transitions(policy)
    batches[0].table["steps"][:] = 1
    config = TrainerConfig(model_server="m", sources={}, embodied={}, vla={}, device="cpu", lora={"rank": 2})
    learner = TorchLearner(config, report_of(policy), None)
    assert learner.update(batches, 1e-2, 0)["logprob_abs_diff"] < 1e-4
    learner.finish(tmp_path / "final")
    ours = likeliest(learner.backend.weights.policy)
    assert not numpy.allclose(ours, before)
    cameras = [table[f"image.{camera}"].tolist() for camera in policy.inputs.cameras.values()]
    asked = list(zip(table["instruction"], zip(*cameras, strict=True), strict=True))
    found = json.loads(theirs(family, "predict", tmp_path / "final", asked).splitlines()[-1])
    shutil.rmtree(tmp_path / "final")
    assert ours == pytest.approx(numpy.array(found), abs=1e-5)
