import pytest

from ng_core.protocol.apis import as_chat, as_responses
from ng_core.protocol.picture_parts import addresses_in

ADDRESS = "file:///a.png"


@pytest.mark.parametrize(
    "part",
    [
        {"type": "input_image", "image_url": ADDRESS},
        {"type": "image_url", "image_url": {"url": ADDRESS}},
        {"video_url": ADDRESS},
        {"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": ADDRESS}}]},
    ],
)
def test_an_address_is_found_in_each_api(part):
    assert list(addresses_in({"messages": [{"role": "user", "content": [part]}]})) == [ADDRESS]


def test_data_and_the_arguments_of_calls_are_no_addresses():
    call = {"type": "tool_use", "input": {"image_url": ADDRESS}}
    assert not list(addresses_in([call, {"type": "input_image", "image_url": "data:image/png;base64,AA=="}]))


def test_a_tools_picture_survives_translation():
    output = [{"type": "input_text", "text": "See:"}, {"type": "input_image", "image_url": "data:,", "detail": "low"}]
    request = {"input": [{"type": "function_call_output", "call_id": "a", "output": output}]}
    assert as_responses.request(as_chat.request(request)) == request
