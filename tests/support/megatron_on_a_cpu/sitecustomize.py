"""With this folder on PYTHONPATH, a process that imports Megatron has what that asks of CUDA done on the CPU."""

import contextlib
import functools
import sys
import types


class Stream:
    def __init__(self, *args, **options): ...

    def wait_stream(self, other): ...

    def synchronize(self): ...

    def record_event(self):
        return self


def on_the_cpu(make):
    @functools.wraps(make)
    def made(*args, **options):
        if str(options.get("device")).startswith("cuda"):
            options["device"] = "cpu"
        return make(*args, **options)

    return made


def patch():
    import torch

    # Megatron compiles small functions, which here would take longer than the tests.
    torch.compiler.set_stance("force_eager")
    torch.cuda.current_device = lambda: "cpu"
    torch.cuda.synchronize = lambda *_: None
    torch.cuda.is_current_stream_capturing = lambda: False
    torch.cuda.Stream = torch.cuda.current_stream = Stream
    torch.cuda.stream = lambda _: contextlib.nullcontext()
    for name in ("zeros", "ones", "empty", "tensor", "arange"):
        setattr(torch, name, on_the_cpu(getattr(torch, name)))
    torch.Tensor.cuda = lambda tensor, *_, **__: tensor
    plain_type = torch.Tensor.type

    def cuda_type(tensor, *args, **options):
        result = plain_type(tensor, *args, **options)
        return result.replace("torch.", "torch.cuda.") if isinstance(result, str) else result

    torch.Tensor.type = cuda_type
    all_to_all = torch.distributed.all_to_all_single

    def with_plain_sizes(*args, **options):
        """Megatron makes numbers only of the sizes that it has to fetch from a GPU."""
        return all_to_all(
            *args, **{name: one.tolist() if torch.is_tensor(one) else one for name, one in options.items()}
        )

    torch.distributed.all_to_all_single = with_plain_sizes
    new_group = torch.distributed.new_group
    groups = {}

    def one_for_the_same_ranks(ranks, **options):
        """Each of gloo's has threads that spin, and ranks that load model after model would gather a thousand."""
        if tuple(ranks) not in groups:
            groups[tuple(ranks)] = new_group(ranks, **options)
        return groups[tuple(ranks)]

    torch.distributed.new_group = one_for_the_same_ranks


def patch_generators():
    """Only dropout would draw from them."""
    import torch

    random = sys.modules["megatron.core.tensor_parallel.random"]
    random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    random._set_cuda_rng_state = lambda *_, **__: None
    torch.cuda.get_rng_state = lambda *_: torch.get_rng_state()


def watch(name, path=None, target=None):
    """This finds no module. It only notes which are looked for."""
    if name == "megatron.core":
        patch()
    elif name == "megatron.core.models.gpt":
        patch_generators()


sys.meta_path.insert(0, types.SimpleNamespace(find_spec=watch))
