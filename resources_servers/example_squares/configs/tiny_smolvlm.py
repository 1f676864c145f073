"""A model server for a tiny SmolVLM, which it makes and warms up at its first start.

The warm-up teaches it to see: it names a square's place and colour, as in "top-left red". But it picks the square at
random, whatever the question, and so is right one time in four. It never sees a held-out colouring.
"""

import hashlib
import logging
import os
import random
import tempfile
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any

from pydantic import Field

from models_servers.transformers_model.app import TransformersConfig, TransformersModel
from resources_servers.example_squares import app as squares

logger = logging.getLogger("models_servers.tiny_smolvlm")
NAME = "tiny-smolvlm"
_STEPS = 300
_BATCH = 32
_PICTURES_OF_EACH = 4
_TOKENS_OF_A_PICTURE = 4
_END = "<end_of_utterance>"
_LIST = "List the squares."
_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}{{ '<image>' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "<end_of_utterance>{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def _recipe_digest() -> str:
    return hashlib.sha256(Path(__file__).read_bytes() + Path(squares.__file__).read_bytes()).hexdigest()[:12]


class TinySmolVlmConfig(TransformersConfig):
    model_name: str = Field(default=NAME, description="Any other name is loaded as `transformers_model` would.")

    @property
    def model_files(self) -> str:
        if self.model_name != NAME:
            return self.model_name
        cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return str(cache / "rollmesh" / f"{NAME}-{_recipe_digest()}")

    def digests_of_fields(self) -> dict[str, str | None]:
        """The folder may not exist yet, so the code that fills it stands for it."""
        return {"warm-up": _recipe_digest()} if self.model_name == NAME else super().digests_of_fields()


class TinySmolVlm(TransformersModel):
    config: TinySmolVlmConfig

    @asynccontextmanager
    async def lifespan(self) -> AsyncIterator[None]:
        folder = Path(self.config.model_files)
        if self.config.model_name == NAME and not folder.exists():
            _make_in(folder)
        async with super().lifespan():
            yield


def _make_in(folder: Path) -> None:
    import torch

    logger.info("warming up a new model, which is kept in %s", folder)
    torch.manual_seed(0)
    processor = _new_processor()
    model = _new_model(processor)
    _warm_up(model, processor)
    folder.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        draft = Path(scratch, "model")
        model.save_pretrained(draft)
        processor.save_pretrained(draft)
        try:
            draft.rename(folder)
        except OSError:
            # Another run may have been quicker.
            if not folder.exists():
                raise


def _new_processor() -> Any:
    import transformers
    from tokenizers import Regex, Tokenizer, models, pre_tokenizers

    texts = ["user assistant :", _LIST, *squares.COLOURS, *map(squares.question_about, squares.PLACES)]
    splitter = pre_tokenizers.Split(Regex(r"[\w-]+|[^\w\s]"), "removed", invert=True)
    words = ["<unknown>", *sorted({word for text in texts for word, _ in splitter.pre_tokenize_str(text)})]
    core = Tokenizer(models.WordLevel({word: id for id, word in enumerate(words)}, "<unknown>"))
    core.pre_tokenizer = splitter
    core.add_special_tokens([_END, "<image>", "<fake_token_around_image>", "<global-img>"])
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token=_END, chat_template=_TEMPLATE)
    size = {"longest_edge": squares.SIDE}
    images = transformers.Idefics3ImageProcessorPil(size=size, max_image_size=size, do_image_splitting=False)
    return transformers.Idefics3Processor(images, tokenizer, _TOKENS_OF_A_PICTURE, _TEMPLATE)


def _new_model(processor: Any) -> Any:
    """It has the class of SmolVLM-256M-Instruct."""
    import transformers

    tokenizer = processor.tokenizer
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 4, "initializer_range": 0.08}
    ids = {"eos_token_id": tokenizer.eos_token_id, "bos_token_id": None, "pad_token_id": None}
    text = {"model_type": "llama", "num_hidden_layers": 2, "vocab_size": len(tokenizer), **sizes, **ids}
    vision = {"num_hidden_layers": 1, "image_size": squares.SIDE, "patch_size": squares.SIDE // 4, **sizes}
    settings = {"image_token_id": processor.image_token_id, "pad_token_id": None, "scale_factor": 2}
    config = transformers.AutoConfig.for_model("idefics3", text_config=text, vision_config=vision, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    # As strong as the pixels, or it takes far longer to learn where a colour is.
    model.model.vision_model.embeddings.position_embedding.weight.data.normal_()
    return model


def _warm_up(model: Any, processor: Any) -> None:
    import torch

    chance = random.Random(0)
    colourings = squares.colourings("train") * _PICTURES_OF_EACH
    images = [[squares.draw(colours, chance)] for colours in colourings]
    pixels = processor.image_processor(images, return_tensors="pt")["pixel_values"]
    picture = f"<fake_token_around_image><global-img>{'<image>' * _TOKENS_OF_A_PICTURE}<fake_token_around_image>"
    optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0.05, _STEPS)
    for step in range(1, _STEPS + 1):
        batch = chance.sample(range(len(colourings)), _BATCH)
        exchanges = [_exchange(colourings[index], chance, lists=step % 2 == 0) for index in batch]
        texts = [f"user: {picture}{asked}{_END}assistant: {reply}{_END}" for asked, reply in exchanges]
        ids = torch.tensor(processor.tokenizer(texts)["input_ids"])
        logits = model(input_ids=ids, pixel_values=pixels[batch], use_cache=False).logits
        # The replies of a batch have one length, with their end token.
        length = len(exchanges[0][1].split()) + 1
        loss = torch.nn.functional.cross_entropy(logits[:, -length - 1 : -1].flatten(0, 1), ids[:, -length:].flatten())
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if step % 100 == 0:
            logger.info("warm-up step %d of %d has the loss %.3f", step, _STEPS, loss.item())


def _exchange(colours: tuple[str, ...], chance: random.Random, *, lists: bool) -> tuple[str, str]:
    described = [f"{place} {colour}" for place, colour in zip(squares.PLACES, colours, strict=True)]
    chance.shuffle(described)
    if lists:
        return _LIST, " ".join(described)
    return squares.question_about(chance.choice(squares.PLACES)), described[0]
