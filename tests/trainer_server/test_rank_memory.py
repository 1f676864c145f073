"""No rank holds the whole model, when it is loaded or when it is exported."""

import contextlib
import re
from pathlib import Path

import psutil
import pytest

from tests.support.backends import policy_of, random_model, random_samples, save_random_model
from trainer_server.backends.base import Form
from trainer_server.config import TrainerConfig
from trainer_server.distributed.ranks import Ranks

pytestmark = [pytest.mark.training, pytest.mark.slow]
SIZES = {"hidden_size": 768, "num_attention_heads": 12, "head_dim": 64, "initializer_range": 0.02}
DENSE = ("qwen3", SIZES | {"intermediate_size": 3072, "num_hidden_layers": 24})
EXPERTS = ("qwen3_moe", SIZES | {"num_experts": 8, "num_experts_per_tok": 2, "num_hidden_layers": 16})
FLOAT32 = {}
LORA = {"lora": True, "dtype": "bfloat16", "kl_coefficient": 0.1}


@contextlib.contextmanager
def rise_in_memory(rises, name):
    """Note the most that any rank's resident memory rises meanwhile. Pages of mapped files count too."""

    def figure(folder, key):
        return 1024 * int(re.search(rf"{key}:\s*(\d+)", (folder / "status").read_text())[1])

    children = psutil.Process().children()
    folders = [Path(f"/proc/{one.pid}") for one in children if "trainer_server.distributed.rank" in one.cmdline()]
    assert len(folders) == 4
    before = {folder: figure(folder, "VmRSS") for folder in folders}
    for folder in folders:
        (folder / "clear_refs").write_text("5")
    yield
    rises[name] = max(figure(folder, "VmHWM") - before[folder] for folder in folders)


@pytest.mark.timeout(900)
@pytest.mark.parametrize(("architecture", "fields"), [(DENSE, FLOAT32), (EXPERTS, FLOAT32), (DENSE, LORA)])
def test_on_four_ranks_none_grows_by_the_size_of_the_models_files(guesser, tmp_path, architecture, fields):
    import transformers

    folder = save_random_model(tmp_path / "model", guesser)
    config = TrainerConfig(model_server="m", sources={}, device="cpu", ranks=4, **fields)
    rises = {}
    with contextlib.closing(Ranks(config)) as ranks:
        ranks.gather()
        # With a tiny model, so that the libraries are loaded.
        ranks.load(config, policy_of(folder), None)
        model = random_model(*architecture).bfloat16()
        model.save_pretrained(folder)
        size = (folder / "model.safetensors").stat().st_size
        with rise_in_memory(rises, "load"):
            ranks.load(config, policy_of(folder), None)
        with rise_in_memory(rises, "write"):
            ranks.write(tmp_path / "export", Form())
        with rise_in_memory(rises, "share"):
            ranks.share(Form(), on_gpu=False)
        with rise_in_memory(rises, "finish"):
            ranks.finish(tmp_path / "final")
        ranks.update([random_samples()[:1]], 0, 0)
        with rise_in_memory(rises, "save"):
            ranks.save(tmp_path / "checkpoint")

    print(f"of {size / 1e6:.0f} MB:", {name: round(rise / size, 2) for name, rise in rises.items()})
    assert max(rises.values()) < size, rises
    final = transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "final").state_dict()
    assert all(final[name].equal(tensor.float()) for name, tensor in model.state_dict().items())
