"""OpenVLA and OpenVLA-OFT: each number of an action is one of the vocabulary's last tokens."""

import math
from pathlib import Path
from typing import Any, NamedTuple

import numpy
import torch
from PIL import Image
from tokenizers import Tokenizer
from torch import Tensor, nn

from ng_core.jsontext import Json, dumps, loads
from ng_core.modeling.shared_tensors import NamedTensors
from ng_core.modeling.vla.blueprint import VlaBlueprint
from ng_core.modeling.vla.inputs import Observations
from ng_core.modeling.vla.policy import Evaluation, Head, Tensors, VlaPolicy
from ng_core.modeling.vla.prismatic import Prismatic, as_published
from ng_core.modeling.vla.statistics import check_statistics
from ng_core.protocol.arrays import Array
from ng_core.protocol.errors import UsageError, did_you_mean

QUESTION = ("In: What action should the robot take to ", "?\nOut:")
# The token that the actions follow, and the one that follows them.
SPACE = "▁"
END = "</s>"
# Files of OFT's variants whose actions are not tokens, or that see more than pictures and text.
_OTHER_PARTS = ("action_head", "noisy_action_projector", "proprio_projector", "vision_backbone")
# Fine-tuning writes this file, and leaves the config with the statistics of pretraining.
_STATISTICS = "dataset_statistics.json"
# In `final/`. A published checkpoint does not say how long its chunks are.
_CHUNK = "rollmesh/chunk.json"
# Tokens stand for -1 to 1. Demonstrations are refused if, in one number of the action, this share lies beyond 1.1.
_FAR_OUTSIDE = 1.1
_MOST_OUTSIDE = 1 / 3


class Prompt(NamedTuple):
    """The first token, the pictures' patches, any padding, and the rest of the question."""

    embeddings: Tensor  # [batch, token, hidden]
    mask: Tensor  # [batch, token]


class OpenVlaPolicy(VlaPolicy):
    """A choice is an action token's place among the action tokens. Choices are [batch, chunk x action]."""

    model: Prismatic

    def __init__(self, blueprint: VlaBlueprint, folder: Path, dtype: torch.dtype) -> None:
        self._is_parallel = blueprint.family == "openvla_oft"
        super().__init__(
            blueprint, folder, dtype, ["base", "left_wrist", "right_wrist"][: 3 if self._is_parallel else 1]
        )
        config = loads((folder / "config.json").read_bytes())
        if config.get("model_type") != "openvla":
            raise ValueError(f"its config.json describes {config.get('model_type') or 'no model'}, not openvla")
        if other := next((file for part in _OTHER_PARTS for file in folder.glob(f"{part}--*")), None):
            raise ValueError(f"it has {other.name}, so it is not a policy of action tokens on pictures and text alone")
        self._pictures = loads((folder / "preprocessor_config.json").read_bytes())
        if {self._pictures["image_resize_strategy"], *self._pictures["interpolations"]} != {"resize-naive", "bicubic"}:
            raise ValueError("its pictures are not resized as OpenVLA's are, with resize-naive and bicubic")
        self._tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
        self._tokenizer.no_padding()
        self._tokenizer.no_truncation()
        self._tokenizer.encode_special_tokens = True
        self._space, self._end = self._id_of(SPACE), self._id_of(END)
        self._read_statistics(config)
        self._bins: int = config["n_action_bins"]
        self._first_token = config["text_config"]["vocab_size"] - config["pad_to_multiple_of"] - self._bins
        self.horizon = blueprint.chunk_size
        if (folder / _CHUNK).exists() and (own := loads((folder / _CHUNK).read_bytes())["chunk_size"]) != self.horizon:
            raise UsageError(f"chunk_size: the model was trained with {own}, as its {_CHUNK} says")
        self._length = blueprint.chunk_size * blueprint.spaces.action_size
        self.model = Prismatic.load(config, folder, dtype)
        self.heads["value"] = Head(self.model.language_model.config.hidden_size, 1)

    def draw(self, count: int, generator: torch.Generator) -> Tensors:
        return {"gumbel": -torch.empty(count, self._length, self._bins).exponential_(generator=generator).log()}

    def act(self, seen: Observations, chance: Tensors, explores: bool) -> Tensors:
        noise = chance["gumbel"] * explores
        with self.mixed_precision():
            prompt = self._prompt(seen)
            hidden = self._in_one_pass(prompt) if self._is_parallel else self._one_by_one(prompt, noise)
            logprobs = self._logprobs(hidden)
            value = self._value(hidden)
        choices = (logprobs + noise).argmax(-1)
        return {
            "action": self.to_simulator(self._decoded(choices)),
            "logprob": self._of_choices(logprobs, choices),
            "value": value,
            "tokens": choices + self._first_token,
        }

    def evaluate(self, seen: Observations, chosen: Tensors) -> Evaluation:
        choices = chosen["tokens"] - self._first_token
        with self.mixed_precision():
            hidden = self._given(self._prompt(seen), choices)
            logprobs = self._logprobs(hidden)
            values = self._value(hidden)
        entropy = -(logprobs.exp() * logprobs).sum(-1).unflatten(1, (self.horizon, -1))
        return Evaluation(self._of_choices(logprobs, choices), entropy, values)

    def imitation_loss(self, seen: Observations, actions: Tensor) -> Tensor:
        choices = self._encoded(self.from_simulator(actions))
        with self.mixed_precision():
            logprobs = self._logits(self._given(self._prompt(seen), choices)).log_softmax(-1)
        return -self._of_choices(logprobs, choices).mean(-1)

    def unnormalized(self, actions: Tensor) -> Tensor:
        return actions * self._half_range.to(actions) + self._middle.to(actions)

    def demonstration_problem(self, actions: Tensor) -> str | None:
        """Quantiles leave a few actions outside, and those are clipped."""
        is_outside = self._normalized(self.from_simulator(actions)).abs() > _FAR_OUTSIDE
        share, place = is_outside.float().mean(0).max(0)
        if share < _MOST_OUTSIDE:
            return None
        problem = f"in {share:.0%} of the actions, number {place + 1} is beyond what the model's tokens stand for"
        return f"{problem}. Choose another unnorm_key, or set actions_q01 and actions_q99 in the policy's `statistics`"

    def layers(self) -> list[nn.Module]:
        return self.model.used_layers()

    def as_published(self, tensors: NamedTensors) -> NamedTensors:
        return as_published(tensors)

    def save_settings(self, folder: Path) -> None:
        self.copy_files(folder, "*.json", "*.model", "*.py")
        if self.blueprint.statistics:
            (folder / _STATISTICS).write_bytes(dumps({"given": {"action": self._given_statistics()}}))
        (folder / _CHUNK).parent.mkdir(exist_ok=True)
        (folder / _CHUNK).write_bytes(dumps({"chunk_size": self.horizon}))

    def _id_of(self, token: str) -> int:
        if (found := self._tokenizer.token_to_id(token)) is None:
            raise ValueError(f"its tokenizer has no token '{token}', as Llama 2's has")
        return found

    def _read_statistics(self, config: Json) -> None:
        statistics = self._given_statistics() if self.blueprint.statistics else self._stored_statistics(config)
        mask = statistics.get("mask", [True] * len(statistics["q01"]))
        check_statistics("actions", {"q01": statistics["q01"], "q99": statistics["q99"], "mask": mask})
        self.require_sizes(None, len(mask))
        low = torch.tensor(statistics["q01"], dtype=torch.float32)
        half = (torch.tensor(statistics["q99"]) - low + 1e-8) / 2
        is_scaled = torch.tensor(mask, dtype=torch.bool)
        self._middle = torch.where(is_scaled, low + half, 0)
        self._half_range = torch.where(is_scaled, half, 1)

    def _given_statistics(self) -> Json:
        given = self.blueprint.statistics
        if given.keys() != {"actions_q01", "actions_q99"}:
            raise UsageError(
                f"statistics: {self.blueprint.family} takes both actions_q01 and actions_q99, and no other"
            )
        return {name.removeprefix("actions_"): numbers for name, numbers in given.items()}

    def _stored_statistics(self, config: Json) -> Any:
        file = self.folder / _STATISTICS
        by_data_set = loads(file.read_bytes()) if file.exists() else config.get("norm_stats") or {}
        key = self.blueprint.unnorm_key
        if key is None and len(by_data_set) != 1:
            raise UsageError(
                f"unnorm_key: choose one of the checkpoint's data sets: {', '.join(by_data_set) or 'none'}"
            )
        if key is not None and key not in by_data_set:
            raise UsageError(f"unnorm_key: the checkpoint has no '{key}'{did_you_mean(key, by_data_set)}")
        return by_data_set[key or next(iter(by_data_set))]["action"]

    def _normalized(self, actions: Tensor) -> Tensor:
        return (actions - self._middle.to(actions)) / self._half_range.to(actions)

    def _decoded(self, choices: Tensor) -> Tensor:
        """The last token stands for the lowest bin. There is one token more than bins, so the first two share one."""
        bins = (self._bins - 1 - choices).clamp(max=self._bins - 2)
        return self.unnormalized(((2 * bins + 1) / (self._bins - 1) - 1).unflatten(1, (self.horizon, -1)))

    def _encoded(self, actions: Tensor) -> Tensor:
        normalized = self._normalized(actions)
        edges = torch.linspace(-1, 1, self._bins, device=self.device)
        return self._bins - torch.bucketize(normalized.clamp(-1, 1), edges, right=True).flatten(1)

    def _prompt(self, seen: Observations) -> Prompt:
        texts = [instruction.lower().join(QUESTION) for instruction in seen.instructions]
        rows = [[*encoding.ids, self._space] for encoding in self._tokenizer.encode_batch(texts)]
        first = torch.tensor([row[:1] for row in rows])
        rest = nn.utils.rnn.pad_sequence([torch.tensor(row[1:]) for row in rows], True, -1, "left").to(self.device)
        pictures = [picture for of_one in zip(*seen.images.values(), strict=True) for picture in of_one]
        patches = self.model.patches(self._pixels(pictures))
        patches = patches.reshape(len(rows), -1, patches.shape[-1])
        embeddings = torch.cat([self._embedded(first), patches, self._embedded(rest.clamp(min=0))], 1)
        return Prompt(embeddings, nn.functional.pad(rest >= 0, (1 + patches.shape[1], 0), value=True))

    def _pixels(self, pictures: list[Array]) -> list[Tensor]:
        margin = (1 - math.sqrt(self.blueprint.crop_area)) / 2

        def resized(picture: Array, size: tuple[int, int]) -> Array:
            height, width = picture.shape[:2]
            box = (margin * width, margin * height, (1 - margin) * width, (1 - margin) * height)
            return numpy.asarray(Image.fromarray(picture).resize(size, Image.Resampling.BICUBIC, box))

        settings = self._pictures
        sizes = [(width, height) for _, height, width in settings["input_sizes"]]
        by_size = {size: numpy.stack([resized(picture, size) for picture in pictures]) for size in set(sizes)}
        of_towers = []
        for size, mean, std in zip(sizes, settings["means"], settings["stds"], strict=True):
            pixels = torch.from_numpy(by_size[size]).to(self.device) / 255
            of_towers.append(((pixels - pixels.new_tensor(mean)) / pixels.new_tensor(std)).permute(0, 3, 1, 2))
        return of_towers

    def _given(self, prompt: Prompt, choices: Tensor) -> Tensor:
        """Return the hidden states that predict these choices, as [batch, chunk x action, hidden]."""
        if self._is_parallel:
            return self._in_one_pass(prompt)
        whole = _followed_by(prompt, self._embedded(choices[:, :-1] + self._first_token))
        return self._run(whole, whole.mask, use_cache=False).last_hidden_state[:, -self._length :]  # type: ignore[no-any-return]

    def _in_one_pass(self, prompt: Prompt) -> Tensor:
        end = self._embedded(torch.full((len(prompt.mask), 1), self._end))
        whole = _followed_by(prompt, nn.functional.pad(end, (0, 0, self._length, 0)))
        # Every token sees all others. Llama would make a mask of two dimensions causal.
        mask = whole.mask[:, None, None].expand(-1, 1, whole.mask.shape[1], -1)
        return self._run(whole, mask, use_cache=False).last_hidden_state[:, -self._length - 2 : -2]  # type: ignore[no-any-return]

    def _one_by_one(self, prompt: Prompt, noise: Tensor) -> Tensor:
        output = self._run(prompt, prompt.mask, use_cache=True)
        states = [output.last_hidden_state[:, -1:]]
        mask = prompt.mask
        for place in range(self._length - 1):
            choice = (self._logprobs(states[-1]) + noise[:, place, None]).argmax(-1)
            mask = nn.functional.pad(mask, (0, 1), value=True)
            token = Prompt(self._embedded(choice + self._first_token), mask)
            output = self._run(token, mask, use_cache=True, cache=output.cache)
            states.append(output.last_hidden_state)
        return torch.cat(states, 1)

    def _run(self, prompt: Prompt, mask: Tensor, **options: object) -> Any:
        positions = (prompt.mask.cumsum(1) - 1)[:, -prompt.embeddings.shape[1] :]
        text_model = self.model.language_model.model
        return text_model(inputs_embeds=prompt.embeddings, attention_mask=mask, position_ids=positions, **options)

    def _embedded(self, ids: Tensor) -> Tensor:
        return self.model.language_model.get_input_embeddings()(ids.to(self.device))  # type: ignore[no-any-return]

    def _logits(self, hidden: Tensor) -> Tensor:
        """They are in float32, so that one token's logits and a whole sequence's choose alike."""
        rows = self.model.language_model.lm_head.weight[self._first_token : self._first_token + self._bins]
        with torch.autocast(self.device.type, enabled=False):
            return nn.functional.linear(hidden.float(), rows.float())

    def _logprobs(self, hidden: Tensor) -> Tensor:
        return (self._logits(hidden) / self.blueprint.temperature).log_softmax(-1)

    def _of_choices(self, logprobs: Tensor, choices: Tensor) -> Tensor:
        return logprobs.gather(-1, choices[..., None]).reshape(len(choices), self.horizon, -1)

    def _value(self, hidden: Tensor) -> Tensor:
        """Its errors never reach the model."""
        return self.heads["value"](hidden[:, 0].detach()).squeeze(1)  # type: ignore[no-any-return]


def _followed_by(prompt: Prompt, embeddings: Tensor) -> Prompt:
    mask = nn.functional.pad(prompt.mask, (0, embeddings.shape[1]), value=True)
    return Prompt(torch.cat([prompt.embeddings, embeddings], 1), mask)
