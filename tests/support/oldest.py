"""Prints the constraints of `make test-oldest`: the lowest torch, transformers and peft that pyproject.toml allows."""

import re
import tomllib
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
OLDEST = ("torch", "transformers", "peft")
# torch requires its own version of triton, and torchvision its own of torch.
UNPINNED = (*OLDEST, "triton", "torchvision", "numpy")
# That triton's interpreter calls int() on an array of one element, which later versions refuse. Compiled kernels don't.
NUMPY = "numpy<2.4"


def lower_bound(package: str) -> str:
    extras = tomllib.loads((REPOSITORY / "pyproject.toml").read_text())["project"]["optional-dependencies"]
    pattern = re.compile(rf"{package}(?:\[.*\])?>=([\d.]+)")
    bounds = {match[1] for extra in extras.values() for requirement in extra if (match := pattern.match(requirement))}
    if len(bounds) != 1:
        raise SystemExit(f"The extras must give {package} one lower bound, the tested one; they give {sorted(bounds)}")
    return bounds.pop()


def constraints() -> list[str]:
    pinned = (REPOSITORY / "constraints.txt").read_text().splitlines()
    kept = [line for line in pinned if "==" in line and line.partition("==")[0] not in UNPINNED]
    return [f"{package}=={lower_bound(package)}" for package in OLDEST] + [NUMPY, *kept]


if __name__ == "__main__":
    print("\n".join(constraints()))
