"""`ng_convert`, there and back, and against Megatron's own reader and writer."""

import json
import os
import pickle
import shutil
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from ng_cli.converting import ng_convert
from tests.support.backends import ARCHITECTURES, save_random_model, save_uneven_model
from tests.support.project import REPOSITORY
from trainer_server.distributed.invitation import ON_LOOPBACK

pytestmark = pytest.mark.megatron
MODELS = {
    "qwen2": {"tie_word_embeddings": False},
    "qwen3": {},
    "qwen3_moe": ARCHITECTURES["qwen3_moe"][1] | {"norm_topk_prob": True},
}


def convert(*arguments, status=0):
    result = CliRunner().invoke(ng_convert, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def assert_same_weights(found, expected):
    import torch
    from safetensors.torch import load_file

    found, expected = (load_file(folder / "model.safetensors") for folder in (found, expected))
    assert found.keys() == expected.keys()
    assert all(found[name].view(torch.uint8).equal(tensor.view(torch.uint8)) for name, tensor in expected.items())


@pytest.mark.parametrize("family", ["llama", *MODELS])
def test_there_and_back_is_exact(guesser, tmp_path, family):
    import transformers

    model = save_uneven_model(tmp_path / "model", guesser, family, MODELS.get(family, {}))
    transformers.AutoModelForCausalLM.from_pretrained(model, dtype="bfloat16").save_pretrained(model)
    convert(model, tmp_path / "there")
    convert(tmp_path / "there", tmp_path / "back")
    assert_same_weights(tmp_path / "back", model)
    assert (tmp_path / "back/config.json").read_text() == (model / "config.json").read_text()
    tokenizers = [transformers.AutoTokenizer.from_pretrained(folder) for folder in (tmp_path / "back", model)]
    assert len({(tokenizer.chat_template, frozenset(tokenizer.vocab.items())) for tokenizer in tokenizers}) == 1


def test_mixed_types_a_copy_of_a_tied_head_and_an_older_config_come_back_as_they_were(guesser, tmp_path):
    from safetensors.torch import load_file, save_file

    model = save_uneven_model(tmp_path / "model", guesser, "llama", {"tie_word_embeddings": True})
    stored = load_file(model / "model.safetensors")
    mixed = {name: tensor if "norm" in name else tensor.bfloat16() for name, tensor in stored.items()}
    save_file(mixed | {"lm_head.weight": mixed["model.embed_tokens.weight"].clone()}, model / "model.safetensors")
    config = config_in(model) | {"dtype": "bfloat16", "rope_theta": 5e5}
    del config["rope_parameters"]
    (model / "config.json").write_text(json.dumps(config))
    convert(model, tmp_path / "there")
    convert(tmp_path / "there", tmp_path / "back")
    save_file(mixed, model / "model.safetensors")
    assert_same_weights(tmp_path / "back", model)
    assert config_in(tmp_path / "back") == config


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_megatron_loads_what_we_write_and_we_read_what_it_saves(guesser, tmp_path, on_a_cpu):
    import torch
    import transformers

    for family, settings in MODELS.items():
        convert(
            save_uneven_model(tmp_path / family / "model", guesser, family, settings), tmp_path / family / "converted"
        )
    jobs = [[str(tmp_path / family), *((1, 2) if "moe" in family else (2, 1))] for family in MODELS]
    command = [sys.executable, "-m", "tests.support.megatron_checkpoints", tmp_path / "store"]
    variables = os.environ | on_a_cpu | ON_LOOPBACK
    ranks = [subprocess.Popen([*command, str(n), json.dumps(jobs)], cwd=REPOSITORY, env=variables) for n in range(4)]
    try:
        assert [rank.wait(800) for rank in ranks] == [0] * 4
    finally:
        for rank in ranks:
            rank.kill()
    for folder in (tmp_path / family for family in MODELS):
        model = transformers.AutoModelForCausalLM.from_pretrained(folder / "model")
        expected = model(torch.tensor([[3, 9, 4, 17, 5, 30, 6, 2]])).logits[0]
        assert (torch.load(folder / "logits.pt") - expected).abs().max() < 1e-4
        assert "--like" in convert(folder / "saved", folder / "back", status=2)
        convert(folder / "saved", folder / "back", "--like", folder / "model")
        assert_same_weights(folder / "back", folder / "model")


class Touches:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return os.mkdir, (str(self.path),)


def test_what_it_cannot_convert_is_refused_and_leaves_nothing(guesser, tmp_path):
    from safetensors.numpy import load_file

    def refusal(*arguments):
        output = convert(arguments[0], tmp_path / "out", *arguments[1:], status=2)
        assert not list(tmp_path.glob("*out*"))
        return output

    model = save_random_model(tmp_path / "model", guesser, "qwen3")
    there = tmp_path / "there"
    convert(model, there)
    assert "exists" in convert(model, there, status=2)
    assert "model_type is gemma2" in refusal(save_random_model(tmp_path / "gemma", guesser, "gemma2"))
    assert "its final/" in refusal(tmp_path)
    llama = save_random_model(tmp_path / "llama", guesser)
    assert "but the checkpoint's own config.json" in refusal(there, "--like", llama)
    foreign = shutil.copytree(there / "release", tmp_path / "foreign")
    assert "no place for its" in refusal(foreign, "--like", llama)
    deeper = save_random_model(tmp_path / "deeper", guesser, "qwen3", {"num_hidden_layers": 3})
    assert "but the config gives [3, 32]" in refusal(foreign, "--like", deeper)
    (deeper / "config.json").write_bytes((model / "config.json").read_bytes())
    assert "model.layers.2" in refusal(deeper)
    untied = save_random_model(tmp_path / "untied", guesser, "qwen3", {"tie_word_embeddings": False})
    (untied / "config.json").write_text(json.dumps(config_in(untied) | {"tie_word_embeddings": True}))
    assert "but they differ" in refusal(untied)

    [data] = there.glob("release/*.distcp")
    whole = data.read_bytes()
    weight = load_file(model / "model.safetensors")["model.embed_tokens.weight"].tobytes()
    data.write_bytes(whole.replace(weight, bytes([weight[0] ^ 1]) + weight[1:]))
    assert "word_embeddings.weight is damaged" in refusal(there)
    data.write_bytes(whole[:-2000])
    assert "cut short" in refusal(there)
    (there / "release/.metadata").write_bytes(pickle.dumps(Touches(tmp_path / "ran")))
    assert "can't be read" in refusal(there)
    assert not (tmp_path / "ran").exists()
