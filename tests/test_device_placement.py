"""The engine and the update on fake CUDA tensors. One on the wrong device raises, and so does reading one's value."""

from types import SimpleNamespace

import pytest

from tests.support.backends import ARCHITECTURES, random_model, random_samples
from tests.support.embedded import params_of

pytestmark = pytest.mark.kernels


@pytest.fixture
def on_a_fake_gpu(monkeypatch):
    """Gives a function that makes a model there, with its attention's shapes. Only the driver's calls are replaced."""
    import torch
    import transformers
    from torch._subclasses.fake_tensor import FakeTensorMode
    from torch.nn.attention.flex_attention import BlockMask

    from ng_core.modeling.attention import survey

    real = random_model(*ARCHITECTURES["gemma2"])
    shapes, mode = survey(real), FakeTensorMode(allow_non_fake_inputs=True)

    def to_device(tensor, device):
        assert tensor.device.type == "cpu"
        with mode:
            return torch.empty(tensor.shape, dtype=tensor.dtype, device=device)

    def from_kv_blocks(*tensors, make=BlockMask.from_kv_blocks, **options):
        with mode:
            return make(*tensors, **options)

    for module in ("attention", "paged_runner", "sampler", "scheduler"):
        monkeypatch.setattr(f"models_servers.transformers_model.engine.{module}.to_device", to_device)
    for module in ("micro_batch", "tree_attention"):
        monkeypatch.setattr(f"trainer_server.backends.common.{module}.to_device", to_device)
    monkeypatch.setattr("models_servers.transformers_model.engine.page_pool.free_memory", lambda device: 2**30)
    monkeypatch.setattr(BlockMask, "from_kv_blocks", from_kv_blocks)
    event = SimpleNamespace(synchronize=lambda: None)
    monkeypatch.setattr(torch.cuda, "current_stream", lambda device: SimpleNamespace(record_event=lambda: event))
    with mode, torch.device("cuda"):
        model = transformers.AutoModelForCausalLM.from_config(real.config, dtype=torch.bfloat16).eval()
    for layer, shape in zip(model.model.layers, shapes, strict=True):
        layer.self_attn.attention_shape = shape
    return model, shapes, mode


@pytest.mark.filterwarnings("ignore:Accessing the data pointer of FakeTensor")
def test_the_engine_launches_steps_without_reading_the_device(on_a_fake_gpu):
    import torch

    from models_servers.transformers_model.engine.attention import ATTENTION
    from models_servers.transformers_model.engine.paged_runner import PagedRunner
    from models_servers.transformers_model.engine.sampler import Sampler, SamplingInput
    from models_servers.transformers_model.engine.step import Sequence, Step

    model, shapes, mode = on_a_fake_gpu
    model.set_attn_implementation(ATTENTION)
    jobs = [params_of([1], temperature=0), params_of([1], top_p=0.9, top_k=5), params_of([1], top_logprobs=2)]
    sequences = [Sequence(list(range(3, 30 + row)), row=row) for row in range(3)]
    with mode, torch.no_grad():
        runner, sampler = PagedRunner(model, shapes, 4, None), Sampler(50, model.device)
        last_ids = torch.zeros(5, dtype=torch.int64, device="cuda")
        for number in range(2):
            step = Step(budget=100)
            assert all(runner.schedule(sequence, step, 0, is_alone=False) for sequence in sequences)
            drawn = sampler(runner.run(step, last_ids), [SamplingInput(params, 0, number) for params in jobs])
            assert (drawn.ids.device.type, drawn.ids.shape) == ("cuda", (3,))
            for sequence in sequences:
                sequence.is_pending = True


def test_the_update_computes_its_loss_without_reading_the_device(on_a_fake_gpu):
    import torch

    from trainer_server.backends.common.micro_batch import MicroBatch
    from trainer_server.backends.common.packing import packs
    from trainer_server.backends.common.totals import Totals
    from trainer_server.backends.common.tree_attention import ATTENTION, FlexTree, PlainTree
    from trainer_server.backends.torch.language_model.scorer import Scorer
    from trainer_server.config import TrainerConfig
    from trainer_server.objectives.objective import Predictions, Targets
    from trainer_server.objectives.policy_gradient import PolicyGradient

    model, shapes, mode = on_a_fake_gpu
    model.set_attn_implementation(ATTENTION)
    [pack], windows = packs(random_samples(), 4096), {shape.window for shape in shapes}
    objective = PolicyGradient(TrainerConfig(model_server="m", sources={}, kl_coefficient=1, entropy_coefficient=1))
    # These are worked out on the host, from real values.
    batch, plain, flex = (
        MicroBatch(pack, model.device, 128),
        *(kind(pack, windows, model.device) for kind in (PlainTree, FlexTree)),
    )
    scorer = Scorer(model, torch.bfloat16)
    scorer.tree = lambda *_: plain
    with mode, torch.no_grad():
        places = torch.arange(5, device="cuda")
        assert all(
            mask.mask_mod(0, 0, places, places).is_cuda and mask.q_indices.is_cuda for mask in flex.masks.values()
        )
        states = scorer(batch)
        for stretch in batch.stretches:
            logprobs, entropy = scorer.logprobs(states, stretch, entropy_grad=True)
            targets = Targets(
                stretch.lengths, stretch.weights, stretch.advantages, stretch.sampler_logprobs, logprobs, logprobs
            )
            loss = objective(Predictions(logprobs, entropy), targets)
            Totals().add("kl", loss.metrics["kl"], where=stretch.versions == 0)
            assert (loss.value.device.type, loss.value.dtype) == ("cuda", torch.float32)
