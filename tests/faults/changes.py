"""Valid bodies, and ways to spoil them. Input drawn from a schema alone seldom gets past the first check."""

import json
import os
import random

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 10))
TOOL = {"name": "get_weather", "description": "d", "parameters": {"type": "object", "properties": {"city": {}}}}
CALL = {"name": "get_weather", "arguments": "{}"}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": "say red"}]},
    {"type": "reasoning", "summary": [{"type": "summary_text", "text": "a"}], "content": [{"text": "a"}]},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "a"}]},
    {"type": "function_call", "call_id": "1", **CALL},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
]
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "say red"}]},
    {"role": "assistant", "reasoning_content": "a", "tool_calls": [{"id": "1", "type": "function", "function": CALL}]},
    {"role": "tool", "tool_call_id": "1", "content": "a"},
]
PARAMS = {"input": ITEMS, "tools": [{"type": "function", **TOOL}], "tool_choice": "auto", "max_output_tokens": 3}
PARAMS |= {"text": {"format": {"type": "text"}}, "stream": False, "stop": ["z"], "seed": 1}
ODD = [None, True, -1, 0, 2**70, 1e308, "", "\ud800", "\0", [], [None], [[]], {}, [{}], {"type": []}]


def changed(value, odd=ODD):
    """Every way to replace one part of `value`, or to leave one out."""
    yield from odd
    for key in value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
        for part in changed(value[key], odd):
            replaced = value.copy()
            replaced[key] = part
            yield replaced
        shorter = value.copy()
        del shorter[key]
        yield shorter


def changed_arrays(arrays):
    """Safetensors files in which one array has another type, shape or value, or is left out."""
    import numpy
    from safetensors.numpy import save

    for name, array in arrays.items():
        others = [array.astype(dtype) for dtype in ("bool", "int8", "uint64", "float16", "float64", "complex64")]
        others += [array[:0], array[:, :0], array[0], array[None], array.sum(), array.repeat(2, 0), array.repeat(2, 1)]
        others += [numpy.full(array.shape, value, "float32") for value in (-1, 3e38, numpy.inf, numpy.nan)]
        yield from (save(arrays | {name: numpy.array(other)}) for other in others)
        yield save({key: arrays[key] for key in arrays if key != name})


def changed_headers(arrays):
    """Safetensors files with one part of the header changed."""
    from safetensors.numpy import save

    file = save(arrays)
    end = 8 + int.from_bytes(file[:8], "little")
    for header in changed(json.loads(file[8:end]), [*ODD, "BF16", "F8_E4M3", "I32"]):
        yield len(text := json.dumps(header).encode()).to_bytes(8, "little") + text + file[end:]


def some(values):
    values = list(values)
    return random.Random(0).sample(values, min(len(values), 10 * EXAMPLES))
