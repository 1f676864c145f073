"""Each family's grammars against its own parser: what the model writes is allowed, and what is allowed is read."""

import asyncio
import functools
import json
import random

import jsonschema
import numpy
import pytest

from models_servers.tokens.grammars.schemas import closed
from models_servers.tokens.parameters import ChatParameters
from ng_core.protocol.errors import MeshError
from tests.support.families import FORMATS, THOUGHT, TOOLS, Conversation, tokenizer_for

each_format = pytest.mark.parametrize("name", FORMATS)
PLACE = {"type": "object", "properties": {"x": {"type": "integer"}, "note": {"type": "string"}}, "required": ["x"]}
TRIP = {
    "type": "object",
    "$defs": {"Place": PLACE, "Mode": {"type": "string", "enum": ["bus", "bus-stop", "7"]}},
    "properties": {
        "to": {"$ref": "#/$defs/Place"},
        "mode": {"$ref": "#/$defs/Mode"},
        "who": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "stops": {"type": "array", "items": {"type": "boolean"}},
        "days": {"type": ["integer", "null"], "minimum": 1, "maximum": 9},
        "why": {"type": "string", "description": "Free text"},
    },
    "required": ["to", "mode", "why"],
}
SCHEMAS = {"plan": TRIP, "plan_later": {"type": "object", "properties": {}}}
STRICT_TOOLS = [
    {"type": "function", "function": {"name": name, "parameters": schema, "strict": True}}
    for name, schema in SCHEMAS.items()
]


class Grammars:
    def __init__(self, folder, form, **settings):
        self.model = Conversation(folder, tokenizer_for(form), **settings).model
        self.template = self.model.template
        self.prompt = self.template.encode(self.template.render([{"role": "user", "content": "Go."}], TOOLS))

    def of(self, **fields):
        params = ChatParameters(messages=[], **fields)
        return asyncio.run(self.model.grammars.of(params, self.template, self.template.prompt_tail(self.prompt)))

    def allows(self, grammar, text):
        try:
            return bool(list(grammar.masks(self.template.encode(text))))
        except ValueError:
            return False

    def random_reply(self, grammar, seed, tools):
        """It leans towards what closes a value, and spells out a closing tag once it has begun one."""
        draw = random.Random(seed)
        matcher = grammar.matcher()
        encode = self.template.encode
        closers = ["\n</parameter>", "</arg_value>", "</｜DSML｜parameter>", "</｜DSML｜ parameter>", "</think>"]
        plain = {*encode('ab1 ,"]}')}
        ids, planned = [], []
        while not ids or ids[-1] not in self.template.end_tokens:
            assert len(ids) < 5000, self.template.decode(ids)
            allowed = numpy.flatnonzero(numpy.unpackbits(numpy.frombuffer(matcher.mask(), "u1"), bitorder="little"))
            allowed = allowed.tolist()
            if len(allowed) > 100 and not planned and draw.random() < 0.3:
                planned = encode(draw.choice(closers))
            if planned and planned[0] in allowed:
                ids.append(planned.pop(0))
            else:
                planned = []
                ids.append(draw.choice([id for id in allowed if len(allowed) <= 100 or id in plain or id > 255]))
            matcher.advance(ids[-1])
        return self.template.parse(self.template.decode(ids[:-1]), self.prompt, tools, ids[-1])


@pytest.fixture(scope="module")
def grammars_of(tmp_path_factory):
    return functools.cache(lambda name: Grammars(tmp_path_factory.mktemp("model"), FORMATS[name]))


@each_format
def test_the_models_own_call_is_allowed_and_an_answer_is_not(grammars_of, name):
    grammars = grammars_of(name)
    form = FORMATS[name]
    grammar = grammars.of(tools=TOOLS, tool_choice="required")
    call = form.calling("Tartu").replace(":  ", ": ")
    assert grammars.allows(grammar, call)
    assert not grammars.allows(grammar, call.replace("get_weather", "get_wealth"))
    assert not grammars.allows(grammar, call.replace("days", "weeks"))
    assert not grammars.allows(grammar, form.answer)
    knows_thoughts = any(closer in form.template for _, closer in grammars.template.family.reasoning_markers)
    assert grammars.allows(grammar, form.thought.replace("THOUGHT", THOUGHT) + call) == knows_thoughts


@each_format
def test_whatever_is_allowed_is_read_as_calls_that_fit(grammars_of, name):
    grammars = grammars_of(name)
    required = grammars.of(tools=STRICT_TOOLS, tool_choice="required")
    named = grammars.of(tools=STRICT_TOOLS, tool_choice={"type": "function", "function": {"name": "plan"}})
    called = set()
    for seed in range(16):
        reply = grammars.random_reply(required if seed % 4 else named, seed, STRICT_TOOLS)
        assert reply.calls and not reply.text.strip(), reply
        assert seed % 4 or [call.name for call in reply.calls] == ["plan"]
        for call in reply.calls:
            jsonschema.validate(json.loads(call.arguments), SCHEMAS[call.name])
            called.add(call.name)
    assert called == SCHEMAS.keys()


@each_format
def test_whatever_is_allowed_is_read_as_an_answer_that_fits(grammars_of, name):
    grammars = grammars_of(name)
    grammar = grammars.of(response_format={"type": "json_schema", "json_schema": {"name": "n", "schema": TRIP}})
    for seed in range(4):
        jsonschema.validate(json.loads(grammars.random_reply(grammar, seed, []).text), TRIP)


def test_with_tools_a_structured_reply_may_be_a_call(grammars_of):
    grammars = grammars_of("Qwen 3")
    call = FORMATS["Qwen 3"].calling("Tartu").replace(":  ", ": ")
    fields = {"tools": TOOLS, "response_format": {"type": "json_object"}}
    replies = (call, '{"a": [1]}<|im_end|>', "Sure.<|im_end|>")
    assert [grammars.allows(grammars.of(**fields), reply) for reply in replies] == [True, True, False]
    assert [grammars.allows(grammars.of(**fields, tool_choice="none"), reply) for reply in replies] == [
        False,
        True,
        False,
    ]


@pytest.mark.parametrize(
    ("tail", "thinks", "answers"), [("<think>\n", True, False), ("<think></think>\n", False, True)]
)
def test_the_prompt_may_have_opened_or_closed_the_reasoning(tmp_path, tail, thinks, answers):
    grammars = Grammars(tmp_path, FORMATS["Qwen 3"])
    grammars.prompt += grammars.template.encode(tail)
    grammar = grammars.of(response_format={"type": "json_object"})
    assert grammars.allows(grammar, "Hm.</think>\n\n{}<|im_end|>") == thinks
    assert grammars.allows(grammar, "{}<|im_end|>") == answers


@pytest.mark.parametrize(
    ("name", "property", "cause"),
    [
        ("Qwen 3", {"type": "array", "uniqueItems": True}, "uniqueItems"),
        ("Qwen 3.5", {"type": "string", "pattern": "^a$"}, "`pattern` can't be enforced"),
        ("Gemma 4", {"type": "array", "minItems": 1}, "`minItems` can't be enforced"),
    ],
)
def test_only_a_strict_tool_must_be_enforced_in_full(grammars_of, name, property, cause):
    function = {"name": "f", "parameters": {"type": "object", "properties": {"p": property}}}
    assert grammars_of(name).of(tools=[{"function": function}], tool_choice="required")
    with pytest.raises(MeshError, match=cause):
        grammars_of(name).of(tools=[{"function": function | {"strict": True}}], tool_choice="required")


def test_objects_are_closed_only_where_that_leaves_the_schema_satisfiable():
    listed = {"properties": {"a": {"properties": {}}, "properties": {"type": "object"}}}
    shut = {"additionalProperties": False}
    assert closed(listed) == {"properties": {"a": {"properties": {}} | shut, "properties": {"type": "object"}}} | shut
    for schema in (
        {"properties": {}, "additionalProperties": True},
        {"properties": {}, "required": ["a"]},
        {"allOf": [{"properties": {"a": {}}}, {"properties": {"b": {}}}]},
        {"properties": {"a": {}}, "anyOf": [{"properties": {"b": {}}, "required": ["b"]}]},
    ):
        assert closed(schema) == schema


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        ({"name": 'a"b'}, "no way to spell"),
        ({"parameters": {"type": "string"}}, "type object"),
        ({"parameters": {"properties": {"p": {"enum": [1, {"q": [2**53 + 1]}]}}}}, "exact only up to"),
        ({"parameters": {"properties": {"p": {"type": "integer", "minimum": 2**53 + 1}}}}, "exact only up to"),
        ({"parameters": {"properties": {"p": {"const": "a<|im_end|>"}}}}, "control token"),
    ],
)
def test_what_would_be_written_wrongly_is_refused(grammars_of, function, cause):
    with pytest.raises(MeshError, match=cause):
        grammars_of("Qwen 3").of(tools=[{"function": {"name": "f"} | function}], tool_choice="required")


def test_far_bounds_and_descriptions_demand_nothing(grammars_of):
    schema = {"type": "integer", "minimum": -(2**62), "maximum": 2**62, "description": "No <|im_end|>"}
    grammars = grammars_of("Qwen 3")
    grammar = grammars.of(response_format={"type": "json_schema", "json_schema": {"schema": schema}})
    assert grammars.allows(grammar, "-12<|im_end|>")
