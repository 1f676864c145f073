"""What a model is conditioned on, from the chat template through the engine to the trace."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Prompt:
    ids: list[int]

    def __len__(self) -> int:
        return len(self.ids)

    def followed_by(self, ids: list[int]) -> "Prompt":
        return Prompt(self.ids + ids)
