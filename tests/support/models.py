"""A tiny model that really calls tools, and the settings that run each engine on a CPU."""

import functools
import os
from pathlib import Path

import pytest

from models_servers.sglang_model.app import lora_flags
from models_servers.tokens.served_lora import PROJECTIONS, AdapterShape
from tests.support.project import REPOSITORY

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUPPORT = Path(__file__).parent / "engines"
WINDOW = 512

TOOLS = [{"type": "function", "function": {"name": "get_weather", "parameters": {"type": "object"}}}]
QUESTION = "What is the weather?"
# Odd spacing, and `rain` + `bow` where the tokenizer has one token: re-tokenizing either would change the ids.
TURNS = [
    ['<tool_call>{ "name":"get_weather",  "arguments":{"city" :"Oslo"} }</tool_call>'],
    ['<tool_call>{"name": "get_weather", "arguments": {"city": "Lima"}}</tool_call>'],
    ["I see a", " rain", "bow", "."],
]


def turn_ids(tokenizer):
    return [[id for part in turn for id in tokenizer.encode(part)] + [tokenizer.eos_token_id] for turn in TURNS]


def train_tiny_model(folder):
    """Two layers that have learnt TURNS by heart, whatever stands between them. Elsewhere they babble."""
    import torch
    import transformers

    from models_servers.tokens.template import ChatTemplate

    torch.manual_seed(0)
    torch.set_num_threads(1)
    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_hidden_layers": 2, "vocab_size": len(tokenizer)}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": WINDOW}
    model = transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, **heads, tie_word_embeddings=True))
    template = ChatTemplate(tokenizer, frozenset({tokenizer.eos_token_id}), {}, None)
    tool = TOOLS[0]["function"] | {"description": "Get the weather in a city.", "strict": True}
    # The keys that the tests send, and the agents SDK through each API. On any other prompt, rounding decides.
    forms = ("name parameters", "name description parameters strict", "name parameters strict description")
    samples = []
    for form in forms:
        tools = [{"function": {key: tool[key] for key in form.split()}}]
        ids, targets = template.encode(template.render([{"role": "user", "content": QUESTION}], tools)), []
        for turn, city in zip(turn_ids(tokenizer), ("Oslo", "Lima", ""), strict=True):
            targets += range(len(ids), len(ids) + len(turn))
            result = f"<tool_response>cold in {city}</tool_response>"
            ids += turn + template.encode(f"\n<|im_start|>user\n{result}<|im_end|>\n<|im_start|>assistant\n")
        samples.append((torch.tensor(ids), torch.tensor(targets)))
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-3, fused=True)
    for step in range(120):
        ids, targets = samples[step % len(samples)]
        logits = model(input_ids=ids[None], logits_to_keep=targets - 1).logits[0]
        torch.nn.functional.cross_entropy(logits, ids[targets]).backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


@functools.cache
def smol_tokenizer():
    import llguidance.hf
    import transformers

    return llguidance.hf.from_tokenizer(transformers.AutoTokenizer.from_pretrained(SMOL))


def masked(logits, llguidance_tokenizer, grammar, sampled):
    """With llguidance's own masks, and none of our code."""
    import llguidance
    import torch

    matcher = llguidance.LLMatcher(llguidance_tokenizer, grammar)
    allowed = []
    for id in sampled:
        allowed.append(torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8) > 0)
        assert matcher.consume_token(id)
    return logits.masked_fill(~torch.stack(allowed)[:, : logits.shape[1]], -torch.inf)


class Reference:
    """A plain fp32 forward pass."""

    def __init__(self, source):
        import transformers

        self.model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype="float32")

    def save_changed(self, folder, seed):
        import torch

        generator = torch.Generator().manual_seed(seed)
        for parameter in self.model.parameters():
            parameter.data = parameter.data + 0.01 * torch.randn(parameter.shape, generator=generator)
        self.model.save_pretrained(folder)
        return self

    def save_adapted(self, folder, seed, rank, target_modules="all-linear"):
        """With a random adapter, of which peft's own files go to the folder."""
        import peft
        import torch

        torch.manual_seed(seed)
        config = peft.LoraConfig(r=rank, lora_alpha=2 * rank, target_modules=target_modules)
        self.model = peft.get_peft_model(self.model, config)
        for name, parameter in self.model.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.03)
        self.model.save_pretrained(folder)
        return self

    def logprobs(self, prompt, sampled, temperature, grammar=None):
        import torch

        with torch.no_grad():
            logits = self.model(input_ids=torch.tensor([prompt + sampled[:-1]]), logits_to_keep=len(sampled)).logits[0]
        if grammar:
            logits = masked(logits, smol_tokenizer(), grammar, sampled)
        return (logits / (temperature or 1)).log_softmax(-1)[range(len(sampled)), sampled].tolist()


def engine_fields(engine, lora_rank=None):
    """What launches the real engine here. With a rank, it can serve adapters."""
    home = REPOSITORY / ".cache/engines" / engine
    if not (home / "installed").exists():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{engine} is not installed; run make test-engines")
    env = {"PYTHONPATH": str(SUPPORT / f"{engine}_path"), "OMP_NUM_THREADS": "1", "DO_NOT_TRACK": "1"}
    if engine == "sglang":
        env |= {"SGLANG_HOST_IP": "127.0.0.1"}
        flags = f"--device cpu --attention-backend torch_native --context-length {WINDOW} --max-total-tokens 8192"
        flags += " --sleep-on-idle"
        if lora_rank:
            # The flags that it is given on a GPU, and what lets it run with them here.
            env["PYTHONPATH"] += f":{SUPPORT / 'unpinned_path'}"
            flags += f" {' '.join(lora_flags(AdapterShape(lora_rank, frozenset({PROJECTIONS}))))}"
            flags += " --lora-backend torch_native"
    else:
        env |= {"VLLM_HOST_IP": "127.0.0.1", "VLLM_NO_USAGE_STATS": "1", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
        env |= {"VLLM_CPU_KVCACHE_SPACE": "1", "VLLM_CPU_OMP_THREADS_BIND": "nobind", "TORCHDYNAMO_DISABLE": "1"}
        flags = f'--max-model-len {WINDOW} --enforce-eager --max-num-seqs 16 -cc {{"custom_ops":["none"]}}'
    arguments = [*flags.split(), "--dtype", "float32"]
    return {"launch": True, "engine_python": str(home / "bin/python"), "engine_args": arguments, "engine_env": env}
