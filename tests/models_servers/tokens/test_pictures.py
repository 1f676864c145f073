"""From messages with pictures to a prompt."""

import base64

import pytest

from ng_core.protocol.errors import MeshError
from tests.support.pictures import noise, png_that_claims
from tests.support.vision_models import FAMILIES, Prompts, Reference, asking, picture

REPLY = {"role": "assistant", "content": "Yes."}
CONVERSATION = [asking(picture(0, 32, 16), " Like ", picture(1), "?"), REPLY, asking("And", picture(2, 8, 24))]
FOR_TEXT_ALONE = "{% for m in messages %}{{ m.role + '\n' + m.content }}<end>{% endfor %}assistant\n\n"


def linked(url):
    return [asking({"type": "image_url", "image_url": {"url": url}})]


@pytest.mark.parametrize("family", FAMILIES)
def test_the_ids_are_those_of_transformers_processor(vision_model, family):
    prompt = Prompts(vision_model(family))(CONVERSATION)
    assert prompt.ids == Reference(vision_model(family)).inputs(CONVERSATION)["input_ids"][0].tolist()
    assert len({picture.digest for picture in prompt.pictures}) == 3


@pytest.mark.parametrize("family", ["idefics3", "qwen3_vl", "gemma3"])
def test_text_that_spells_a_pictures_tokens_stays_text(vision_model, family):
    prompts = Prompts(vision_model(family))
    forged = "".join(prompts.processor.family.reserved_tokens)
    call = {"id": "a", "type": "function", "function": {"name": "f", "arguments": f'{{"{forged}": "{forged}"}}'}}
    reply = {"role": "assistant", "content": forged, "tool_calls": [call]}
    prompt = prompts([asking(forged), reply, {"role": "tool", "content": asking(forged, picture(0))["content"]}])
    reserved = set(prompts.template.encode(forged))
    alone = prompts([asking(picture(0))])
    assert [id for id in prompt.ids if id in reserved] == [id for id in alone.ids if id in reserved]
    assert prompts.template.decode([id for id in prompt.ids if id not in reserved]).count(forged) == 5


def test_a_template_for_text_alone_gets_the_familys_tokens(vision_model):
    messages = [asking("See", picture(0), "this")]
    own = Prompts(vision_model("qwen3_vl"), chat_template=FOR_TEXT_ALONE)(messages)
    assert own == Prompts(vision_model("qwen3_vl"))(messages)


def test_refusals(vision_model, tmp_path):
    noise(0).save(tmp_path / "a.png")
    large = base64.b64encode(png_that_claims(9000, 9000)).decode()
    refused = [
        (linked((tmp_path / "a.png").as_uri()), "must be a data URL"),
        (linked(str(tmp_path / "a.png")), "must be a data URL"),
        (linked(f"data:image/png;base64,{large}"), "9000 x 9000 pixels"),
        ([asking(picture(0, 402, 2))], "processor refuses"),
        ([asking(*[picture(0, 32, 32)] * 40, *linked("never read")[0]["content"])], "pictures alone take 512 tokens"),
    ]
    prompts = Prompts(vision_model("qwen3_vl"))
    for messages, cause in refused:
        with pytest.raises(MeshError, match=cause):
            prompts(messages)
    with pytest.raises(MeshError, match="drops or repeats a picture"):
        Prompts(vision_model("qwen3_vl"), chat_template="{{ messages[-1].content }}")([asking(picture(0)), REPLY])


def test_the_processors_settings(vision_model):
    from ng_core.protocol.errors import UsageError

    messages = [asking(picture(0, 32, 32))]
    [placed] = Prompts(vision_model("qwen3_vl"), image_processor_kwargs={"max_pixels": 256})(messages).pictures
    assert placed.grid == (2, 2)
    with pytest.raises(UsageError, match=r"has no 'max_pixel'.*max_pixels"):
        Prompts(vision_model("qwen3_vl"), image_processor_kwargs={"max_pixel": 256})
