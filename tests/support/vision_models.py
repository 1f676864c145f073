"""Tiny random models of the real classes that see, and transformers' own way to run them."""

from unittest import mock

from ng_core.pictures import decode
from tests.support.pictures import url_of

FAMILIES = ["idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl", "gemma3"]
_QWEN_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
_GEMMA_TOKENS = {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>", "image_token": "<image_soft_token>"}
_SMOL_TOKENS = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
_TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}PICTURE{% else %}{{ part.text | trim }}{% endif %}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}assistant\n{% endif %}"
)
_TEXT = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 3, "initializer_range": 0.2}
_TEXT |= {"num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 512}
_TEXT |= {"bos_token_id": None, "pad_token_id": None, "eos_token_id": 256}
_SIGLIP = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_SIGLIP |= {"image_size": 16, "patch_size": 4}


def picture(seed, width=16, height=16):
    return {"type": "image_url", "image_url": {"url": url_of(seed, width, height)}}


def asking(*parts):
    return {"role": "user", "content": [{"type": "text", "text": p} if isinstance(p, str) else p for p in parts]}


def save_vision_model(folder, family, **sizes):
    import torch
    import transformers

    make = {"idefics3": _smol, "smolvlm": _smol, "qwen2_5_vl": _qwen, "qwen3_vl": _qwen, "gemma3": _gemma}[family]
    tokenizer, image_processor, settings = make(family, **sizes)
    settings["text_config"] |= _TEXT | {"vocab_size": len(tokenizer)}
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    for parameter in model.parameters():
        # Some start as zeros, which would hide the picture.
        parameter.data += 0.1 * torch.randn_like(parameter)
    for part in (model, tokenizer, image_processor):
        part.save_pretrained(folder)
    if make is not _qwen:
        (folder / "processor_config.json").write_text('{"image_seq_len": 4, "image_seq_length": 16}')
    return folder


def _tokenizer(tokens, placeholder, **named):
    import transformers
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({sign: id for id, sign in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<end>", *tokens])
    options = {"chat_template": _TEMPLATE.replace("PICTURE", placeholder), "extra_special_tokens": named}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>", **options)


def _smol(family):
    import transformers

    tokenizer = _tokenizer([*_SMOL_TOKENS, "<row_1_col_1>", "<row_1_col_2>"], "<image>")
    kind = transformers.Idefics3ImageProcessorPil if family == "idefics3" else transformers.SmolVLMImageProcessorPil
    processor = kind(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
    settings = {"text_config": {"model_type": "llama"}, "vision_config": _SIGLIP, "scale_factor": 2}
    return tokenizer, processor, settings | {"image_token_id": 257, "pad_token_id": None}


def _qwen(family, patch=4):
    import transformers

    tokenizer = _tokenizer(_QWEN_TOKENS, "<|vision_start|><|image_pad|><|vision_end|>")
    processor = transformers.Qwen2VLImageProcessorPil(
        patch_size=patch, min_pixels=16 * patch**2, max_pixels=64 * patch**2
    )
    text = {"rope_parameters": {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}}
    vision = {"depth": 2, "hidden_size": 16, "intermediate_size": 32, "num_heads": 2, "out_hidden_size": 32}
    if family == "qwen3_vl":
        text["head_dim"] = 16
        # As published. transformers takes it for granted, but the engines don't.
        text["rope_parameters"]["mrope_interleaved"] = True
        vision |= {"num_position_embeddings": 16, "deepstack_visual_indexes": [0, 1]}
    else:
        vision |= {"window_size": 4 * patch, "fullatt_block_indexes": [1]}
    names = ("vision_start", "vision_end", "image", "video")
    ids = {f"{name}_token_id": id for id, name in enumerate(names, 257)}
    return tokenizer, processor, {"text_config": text, "vision_config": vision | {"patch_size": patch}, **ids}


def _gemma(family):
    import transformers

    tokenizer = _tokenizer(list(_GEMMA_TOKENS.values()), "<start_of_image>", **_GEMMA_TOKENS)
    processor = transformers.Gemma3ImageProcessorPil(size={"height": 16, "width": 16})
    # The window is shorter than a picture.
    text = {"head_dim": 16, "sliding_window": 12, "layer_types": ["sliding_attention", *["full_attention"] * 2]}
    ids = {"boi_token_index": 257, "eoi_token_index": 258, "image_token_index": 259}
    vision = _SIGLIP | {"vision_use_head": False}
    return tokenizer, processor, {"text_config": text, "vision_config": vision, "mm_tokens_per_image": 16, **ids}


class Reference:
    """transformers' processor and forward pass, with none of our code between them."""

    def __init__(self, folder):
        import transformers

        model = transformers.AutoModelForImageTextToText.from_pretrained(folder, attn_implementation="eager")
        self.model = model.float()
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
        images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
        family = model.config.model_type
        if family.startswith("qwen"):
            kind = transformers.Qwen3VLProcessor if family == "qwen3_vl" else transformers.Qwen2_5_VLProcessor
            # Its part for videos needs torchvision.
            with mock.patch.object(kind, "check_argument_for_proper_class"):
                self.processor = kind(images, tokenizer, None, chat_template=tokenizer.chat_template)
        elif family == "smolvlm":
            # Its own needs that too, and treats pictures alike.
            self.processor = transformers.Idefics3Processor(images, tokenizer, 4, tokenizer.chat_template)
        else:
            self.processor = transformers.AutoProcessor.from_pretrained(folder, backend="pil")

    def inputs(self, messages):
        lists = [message["content"] for message in messages if isinstance(message["content"], list)]
        images = [decode(part["image_url"]["url"]) for parts in lists for part in parts if "image_url" in part]
        messages = [message | {"content": _as_templates_take(message["content"])} for message in messages]
        text = self.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
        return dict(self.processor(text=[text], images=[images] if images else None, return_tensors="pt"))

    def logprobs(self, messages, reply):
        """Of each of the reply's ids."""
        import torch

        inputs = self.inputs(messages)
        inputs.pop("attention_mask")
        inputs["input_ids"] = torch.cat([inputs["input_ids"], torch.tensor([reply[:-1]], dtype=torch.int64)], dim=1)
        for name in inputs.keys() & {"token_type_ids", "mm_token_type_ids"}:
            inputs[name] = torch.nn.functional.pad(inputs[name], (0, len(reply) - 1))
        logits = self.model(**inputs, use_cache=False).logits[0, -len(reply) :]
        return logits.log_softmax(1)[range(len(reply)), reply]


def _as_templates_take(content):
    return content if isinstance(content, str) else [{"type": "image"} if "image_url" in p else p for p in content]


class Prompts:
    """A model server's way from messages to a prompt."""

    def __init__(self, folder, **settings):
        from models_servers.tokens.config import TokenConfig
        from models_servers.tokens.pictures import PictureMarks
        from models_servers.tokens.prompts import PromptBuilder
        from models_servers.tokens.template import ChatTemplate
        from ng_core.modeling.language_model import describe
        from ng_core.modeling.vision.processor import load_processor

        config = TokenConfig(model_name=str(folder), **settings)
        self.source = config.model_source()
        model = describe(self.source)
        self.processor = load_processor(self.source, model.tokenizer)
        self.template = ChatTemplate(model.tokenizer, model.end_tokens, {}, None, PictureMarks(self.processor))
        self._builder = PromptBuilder(self.template, model, config, model.context_length)

    def __call__(self, messages, **request):
        from models_servers.tokens.parameters import ChatParameters

        return self._builder.for_chat(ChatParameters(messages=messages, **request), None)


def samples_of(folder, reference):
    """Samples that share some pictures and differ in others, and a loss with the gradient that they should give."""
    from trainer_server.data.batching import TrainingSample

    prompts = Prompts(folder)
    conversations = [[asking("See", picture(seed), "What?")] for seed in (0, 0, 1)]
    conversations += [[asking("See", picture(0), "And", picture(2, 32, 16), picture(0))], [asking("See nothing")]]
    samples = []
    loss = 0
    for number, messages in enumerate(conversations):
        prompt = prompts(messages)
        reply = [10, 20 + number, 30]
        logprobs = reference.logprobs(messages, reply)
        advantage = number - 1.5
        loss -= advantage * logprobs.sum()
        positions = list(range(len(prompt), len(prompt) + 3))
        lists = (prompt.ids + reply, positions, logprobs.tolist(), [1] * 3, [advantage] * 3)
        samples.append(TrainingSample(0, *lists, pictures=list(prompt.pictures)))
    return samples, loss
