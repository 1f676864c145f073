"""One update of a language model: gradients by micro-batch, then AdamW."""

import math
from collections import defaultdict
from pathlib import Path

import torch

from ng_core.jsontext import Json
from ng_core.modeling.devices import choose_device
from ng_core.modeling.language_model import describe, load_language_model
from ng_core.protocol.errors import UsageError
from trainer_server.backends.base import clipped, loss_of
from trainer_server.backends.torch.language_model.forward import Forward, Targets, Tensor
from trainer_server.backends.torch.language_model.offloading import Offloaded
from trainer_server.backends.torch.language_model.optimizer import adamw, read_state, restore, save_state
from trainer_server.backends.torch.language_model.packing import packs
from trainer_server.backends.torch.language_model.weights import Trainable, digest_of
from trainer_server.config import TrainerConfig
from trainer_server.data.batching import Sample
from trainer_server.distributed import sharding
from trainer_server.objectives import losses


class LanguageModel:
    """Among several ranks, each is given all samples, computes its share, and returns the metrics of all."""

    def __init__(self, config: TrainerConfig, name: str, revision: str | None, checkpoint: Path | None) -> None:
        self._config, self._loss, self._offloaded = config, loss_of(config), Offloaded()
        self._device, dtype = choose_device(config.device, config.dtype)
        self._dtype, self._on_gpu = getattr(torch, dtype), self._device.startswith("cuda")
        torch.manual_seed(config.seed)
        self._tokenizer = describe(name, revision).tokenizer
        # A model that is to be sharded may not fit one device.
        first_device = self._device if sharding.count() == 1 else "cpu"
        self.weights = Trainable(name, revision, first_device, dtype, config.lora, checkpoint)
        self.forward, self._reference = Forward(self.weights.model, self._dtype), None
        if self._on_gpu if config.activation_checkpointing == "auto" else config.activation_checkpointing:
            self.weights.checkpoint_activations()
        sharding.shard(self.forward, self._device, self._dtype)
        self._base_digest = self.weights.base_digest
        if config.kl_coefficient and not config.lora:
            reference = load_language_model(name, first_device, dtype, revision).requires_grad_(False)
            self._reference, self._base_digest = Forward(reference, self._dtype), digest_of(reference)
            sharding.shard(self._reference, self._device, self._dtype)
        self.optimizer = adamw(self.weights.parameters, config)
        if checkpoint:
            state = read_state(checkpoint)
            if state.get("base_digest") != self._base_digest:
                raise UsageError(f"the weights of {name} have changed, so {checkpoint} can't be resumed on them")
            restore(self.optimizer, state, checkpoint)
            torch.set_rng_state(state["random"].clone())
            if self._on_gpu and state["gpu_random"] is not None:
                torch.cuda.set_rng_state(state["gpu_random"].clone(), self._device)

    def update(self, mini_batches: list[list[Sample]], learning_rate: float) -> Json:
        self._offloaded.give_back()
        config, means = self._config, _Means()
        needs_all = config.kl_coefficient or config.entropy_coefficient or ":" in config.loss
        kept = [[sample for sample in batch if needs_all or any(sample.advantages)] for batch in mini_batches]
        work = [self._micro_batches(samples) for samples in kept]
        if not work[0]:
            for targets in self._micro_batches([s for s in mini_batches[0] if s.group == mini_batches[0][0].group]):
                difference = (self.forward.logprobs(targets) - targets.sampler).abs()
                (means if targets.counts else _Means()).add("logprob_abs_diff", difference)
        # The first mini-batch sees the step's starting weights anyway, and plain PPO does not use them.
        later = [targets for batch in work[1:] for targets in batch if config.loss != "ppo"]
        starts = {targets: self.forward.logprobs(targets) for targets in later}
        self.optimizer.param_groups[0]["lr"], skipped = learning_rate, 0
        for number, batch in enumerate(work):
            ours = (self._backward(t, starts.get(t), number == 0, means if t.counts else _Means()) for t in batch)
            loss, limit = sum(sharding.from_all(sum(ours))), config.max_grad_norm or math.inf
            norm = sharding.whole(torch.nn.utils.clip_grad_norm_(self.weights.parameters.values(), limit))
            if math.isfinite(loss) and norm.isfinite():
                self.optimizer.step()
                means.add("loss", torch.tensor([loss]))
                means.add("grad_norm", norm)
            else:
                skipped += 1
            self.optimizer.zero_grad(set_to_none=False)
        groups, used = ({sample.group for batch in batches for sample in batch} for batches in (mini_batches, kept))
        tokens = sum(sharding.from_all(sum(len(t.pack.ids) for batch in work for t in batch if t.counts)))
        counts = {"updates_skipped": skipped, "tokens_computed": tokens}
        return means.to_json() | counts | {"groups_skipped_share": 1 - len(used) / len(groups)}

    def export(self, folder: Path) -> None:
        self._offloaded.give_back()
        self.weights.save_merged(folder, self._dtype)

    def save(self, folder: Path) -> None:
        self._offloaded.give_back()
        self.weights.save_trained(folder)
        self._save_tokenizer(folder)
        gpu_random = torch.cuda.get_rng_state(self._device) if self._on_gpu else None
        rest = {"random": torch.get_rng_state(), "gpu_random": gpu_random, "base_digest": self._base_digest}
        save_state(self.optimizer, rest, folder)

    def finish(self, folder: Path) -> None:
        self._offloaded.give_back()
        self.weights.save_merged(folder, self.weights.model.dtype)
        self._save_tokenizer(folder)
        if self._config.lora:
            self.weights.save_trained(folder / "adapter")

    def offload(self) -> None:
        weights = [*self.forward.parameters(), *(self._reference.parameters() if self._reference else ())]
        moments = [tensor for state in self.optimizer.state.values() for tensor in state.values()]
        self._offloaded.take([*weights, *(parameter.grad for parameter in self.optimizer.state), *moments])

    def _save_tokenizer(self, folder: Path) -> None:
        if sharding.rank() == 0:
            self._tokenizer.save_pretrained(folder)

    def _micro_batches(self, samples: list[Sample]) -> list[Targets]:
        budget = self._config.micro_batch_tokens if self.forward.takes_trees else None
        # By size, so that ranks work on packs of about the same length at the same time.
        by_size = sorted(packs(samples, budget), key=lambda pack: -len(pack.ids))
        return [Targets(pack, self._device, counts) for pack, counts in sharding.share(by_size)]

    def _backward(self, targets: Targets, known_start: Tensor | None, unchanged: bool, means: "_Means") -> float:
        """Add a micro-batch's gradient and return its loss. `unchanged` says that this step has not stepped yet."""
        config, total = self._config, 0.0
        reference = self._reference_logprobs(targets) if config.kl_coefficient else None
        states = self.forward(targets)
        # Each chunk of logits is differentiated as far as here and then freed. The model's body follows, once.
        cut = states.detach().requires_grad_()
        for tokens, logprobs, entropy in self.forward.chunks(cut, targets, bool(config.entropy_coefficient)):
            sampler = targets.sampler[tokens]
            start = logprobs.detach() if known_start is None else known_start[tokens]
            loss = self._loss(logprobs, start, sampler, targets.advantages[tokens])
            if reference is not None:
                divergence = losses.kl(logprobs, reference[tokens], config.kl_estimator)
                loss = loss + config.kl_coefficient * divergence
                means.add("kl", divergence)
            weighted = ((loss - config.entropy_coefficient * entropy) * targets.weights[tokens]).sum()
            (weighted * sharding.count()).backward()  # FSDP2 takes the mean over ranks.
            total += weighted.item()
            means.add("clip_fraction", clipped(config, logprobs.detach(), start, sampler))
            means.add("entropy", entropy)
            if unchanged or known_start is not None:
                means.add("logprob_abs_diff", (start - sampler).abs())
        states.backward(cut.grad)
        return total

    def _reference_logprobs(self, targets: Targets) -> Tensor:
        if self._reference:
            return self._reference.logprobs(targets)
        with self.weights.without_adapter():
            return self.forward.logprobs(targets)


class _Means:
    def __init__(self) -> None:
        self._values: dict[str, list[Tensor]] = defaultdict(list)

    def add(self, name: str, values: Tensor) -> None:
        self._values[name].append(values.detach().float().flatten())

    def to_json(self) -> Json:
        ours = {name: torch.cat(values) for name, values in self._values.items()}
        ranks = sharding.from_all({name: (values.sum().item(), len(values)) for name, values in ours.items()})
        parts = {name: [rank[name] for rank in ranks if name in rank] for name in ranks[0]}
        return {
            name: sum(total for total, _ in pairs) / sum(size for _, size in pairs) for name, pairs in parts.items()
        }
