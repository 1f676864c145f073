"""What a trainer and a model server say to each other about weights. No I/O."""

from typing import Annotated, Literal

from pydantic import BaseModel, Field

from ng_core.config.schema import Count, Host, Port, Positive
from ng_core.jsontext import Json
from ng_core.protocol.body import Body

# As safetensors names them.
TensorType = Literal["F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL"]
TORCH_TYPES: dict[TensorType, str] = {
    "F64": "float64",
    "F32": "float32",
    "F16": "float16",
    "BF16": "bfloat16",
    "I64": "int64",
    "I32": "int32",
    "I16": "int16",
    "I8": "int8",
    "U8": "uint8",
    "BOOL": "bool",
}
Size = Annotated[int, Field(ge=0, lt=2**48)]
# Each tensor's name, type and shape, in the order in which they are sent or laid out.
Layout = list[tuple[str, TensorType, list[Size]]]
UploadId = Annotated[str, Field(pattern=r"^[a-zA-Z0-9]{1,64}$")]
Hex = Annotated[str, Field(pattern=r"^([0-9a-f]{2}){0,512}$")]


def with_torch_types(layout: Layout) -> list[tuple[str, str, list[int]]]:
    return [(name, TORCH_TYPES[type_name], shape) for name, type_name, shape in layout]


class Adapter(BaseModel, extra="forbid", frozen=True, defer_build=True):
    """Says that the tensors are a LoRA adapter under peft's names, for the weights that the server started from."""

    rank: Count
    alpha: Positive


class Broadcast(BaseModel, extra="forbid", defer_build=True):
    """A torch.distributed group whose rank 0 keeps its store at this address, and sends these tensors in order."""

    name: Annotated[str, Field(pattern=r"^[a-zA-Z0-9]{8,64}$")]
    host: Host
    port: Port
    backend: Literal["nccl", "gloo"]
    receivers: Count
    tensors: Layout


class HostMemory(BaseModel, extra="forbid", defer_build=True):
    """An anonymous file that a process holds open. Its name shows that the numbers mean the same to the reader."""

    pid: Count
    descriptor: Size
    name: Annotated[str, Field(pattern=r"^rollmesh-[0-9a-f]{32}$")]


class DeviceMemory(BaseModel, extra="forbid", defer_build=True):
    """A CUDA IPC handle as torch makes it, on the GPU with this UUID. It can be opened once."""

    gpu: str
    handle: Hex
    size: Size
    offset: Size
    counter: Hex
    counter_offset: Size
    event: Hex
    waits_for_event: bool


class SharedTensors(BaseModel, extra="forbid", defer_build=True):
    """Tensors in one block of memory. Their owner leaves them alone until the push is answered."""

    block: HostMemory | DeviceMemory
    tensors: Layout


class Push(BaseModel, extra="forbid", defer_build=True):
    """New weights, from a folder that the server can read, an upload, a broadcast, shared memory or Tinker."""

    version: Annotated[int, Field(ge=0, lt=2**63)]
    path: Annotated[str, Field(pattern=r"^[^\x00]{1,1000}$")] | None = None
    upload: UploadId | None = None
    broadcast: Broadcast | None = None
    memory: SharedTensors | None = None
    reference: Annotated[str, Field(pattern=r"^tinker://[!-~]{1,1000}$")] | None = None
    adapter: Adapter | None = None


class Abilities(BaseModel, defer_build=True):
    """What a trainer must know of a sampler to choose how weights reach it, and whether the two take turns."""

    # The names under which it takes tensors from shared memory: those of the transformers module that it runs, or
    # those of the model's files. None if it takes none.
    memory_names: Literal["module", "checkpoint"] | None = None
    takes_adapters: bool = False
    # The UUIDs of the GPUs that it computes on, where they are known.
    gpus: list[str] = Field(default_factory=list)
    can_sleep: bool = True
    # Whether it makes do with the memory that is free when it wakes. Otherwise it needs all that it had before.
    fits_free_memory: bool = False
    # The coarsest type that it computes in, where that is known.
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    # Its base model's name at Tinker, if it samples there. It then takes weights only by reference.
    tinker_model: str | None = Field(default=None, exclude_if=lambda name: name is None)


class WeightsOrigin(Body):
    """The weights that a server started from."""

    model_name: str
    revision: str | None = None
    # Of a language model.
    context_length: int | None = Field(default=None, exclude_if=lambda length: length is None)
    image_processor_kwargs: Json | None = Field(default=None, exclude_if=lambda settings: settings is None)
    # Of a simulator's policy: what its network is built from.
    blueprint: Json | None = Field(default=None, exclude_if=lambda blueprint: blueprint is None)


class WeightsReport(WeightsOrigin):
    version: int
    # The engine lacks this version, and samples nothing until the next push.
    missing: bool = False
    abilities: Abilities = Field(default_factory=Abilities)


class Receivers(BaseModel, defer_build=True):
    """Who would join a broadcast."""

    count: int
    # That of one of them, unless all are on this machine.
    host: str | None
    takes_nccl: bool
