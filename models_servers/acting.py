"""What the servers of simulators' policies share: the query of `/act`, and the checks of what goes in and out."""

import contextlib
import math
from typing import Annotated

from pydantic import BaseModel, Field

from ng_core.protocol.arrays import IMAGE, Arrays, Spaces
from ng_core.protocol.error_types import ErrorType
from ng_core.protocol.errors import MeshError, UsageError, bad_request
from ng_core.server.base import Context


class ActQuery(BaseModel, extra="forbid", defer_build=True):
    """The query of `/act`."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] | None = None
    greedy: bool = False


async def spaces_of(simulator: str, context: Context) -> Spaces:
    async with contextlib.aclosing(context.connect()) as mesh:
        try:
            return Spaces.model_validate(await mesh.call_json(simulator, "/spaces"))
        except MeshError as error:
            if error.status in (404, 405) or error.type == ErrorType.NOT_FOUND:
                raise UsageError(f"resources_server: '{simulator}' is no simulator") from None
            raise


def checked_observation(arrays: Arrays, spaces: Spaces) -> Arrays:
    count = next(iter(arrays["state"].shape), 0) if "state" in arrays else 0
    # The type of each array, and the shape of one row of it.
    expected = {IMAGE + name: ("uint8", shape) for name, shape in spaces.images.items()}
    expected["state"] = ("float32", (spaces.state_size,))
    for name, (dtype, shape) in expected.items():
        if not count or name not in arrays or arrays[name].dtype != dtype or arrays[name].shape != (count, *shape):
            raise bad_request(f"'{name}' must be {dtype}, with a row of the shape {list(shape)} for each observation")
    return {name: arrays[name] for name in expected}


def instruction_in(arrays: Arrays) -> str:
    return arrays["instruction"].tobytes().decode(errors="replace") if "instruction" in arrays else ""


def require_finite(reply: Arrays, observation: Arrays) -> None:
    """For the few numbers of a step, Python's sums take a fraction of the time of numpy's calls."""
    if math.isfinite(sum(reply["logprob"].ravel().tolist()) + sum(reply["value"].tolist())):
        return
    if not all(map(math.isfinite, observation["state"].ravel().tolist())):
        raise bad_request("'state' holds numbers that are not finite")
    raise MeshError(ErrorType.POLICY_ERROR, "the network gave numbers that are not finite")
