"""A token model that knows the right reply in every client's conversation."""

import contextlib
import json
import re

from models_servers.tokens.config import TokenConfig
from models_servers.tokens.engine import Chunk, Engine, Token
from models_servers.tokens.model import TokenModel
from tests.support.clients.weather import ANSWER, REPORT, REPORT_QUESTION, get_weather

WINDOW = 4096
# The names that the clients give to a tool which takes the report.
_REPORT_TOOL = re.compile(r'"name": "(Report|final_result|json_tool_call)"')


def right_reply(prompt):
    must_look = "get_weather" in prompt and get_weather("Oslo") not in prompt
    if "def get_weather" in prompt:
        code = 'print(get_weather("Oslo"))' if must_look else f'final_answer("{ANSWER}")'
        return json.dumps({"thought": "Next.", "code": code}) if '"thought"' in prompt else f"<code>{code}</code>"
    if must_look:
        return _call("get_weather", {"city": "Oslo"})
    if tool := _REPORT_TOOL.search(prompt):
        return _call(tool[1], REPORT.model_dump())
    if "final_answer" in prompt:
        return _call("final_answer", {"answer": ANSWER})
    return REPORT.model_dump_json() if REPORT_QUESTION in prompt else ANSWER


def _call(name, arguments):
    call = json.dumps({"name": name, "arguments": arguments})
    return f"<tool_call>{call}</tool_call>"


class TeacherEngine(Engine):
    window = WINDOW

    def __init__(self, tokenizer):
        self.tokenizer = tokenizer

    async def generate(self, request):
        reply = right_reply(self.tokenizer.decode(request.prompt.ids))
        for id in [*self.tokenizer.encode(reply), self.tokenizer.eos_token_id]:
            yield Chunk([Token(id, 0.0, 0)])


class Teacher(TokenModel):
    config: TokenConfig

    @contextlib.asynccontextmanager
    async def start_engine(self, model):
        yield TeacherEngine(model.tokenizer)
