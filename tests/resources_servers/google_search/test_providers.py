"""Stand-ins on loopback give the replies that SearXNG and Tavily document."""

import asyncio
from contextlib import aclosing

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from ng_core import ToolError
from ng_core.protocol.errors import MeshError
from resources_servers.google_search.config import SearchConfig
from resources_servers.google_search.providers import Searxng, Tavily
from tests.support.upstream import HANG_UP

KEY = "tvly-0123456789abcdef"
RESULTS = [
    {"url": f"https://pages.test/{n}", "title": f"Page {n}", "content": "Words.", "score": 0.5} for n in range(3)
]
HITS = [("https://pages.test/0", "Page 0", "Words."), ("https://pages.test/1", "Page 1", "Words.")]


async def search(service, query="tides"):
    async with aclosing(service):
        return await service.search(query, 2)


def tavily(upstream, reply):
    async def main():
        return await search(Tavily(SearchConfig(tavily_base_url=upstream.origin, tavily_api_key=KEY)))

    upstream.behave = lambda seen: reply
    return asyncio.run(main())


def searxng(query, known, down=(), formats=("html", "json"), infoboxes=()):
    async def answer(request):
        form = await request.post()
        if form["format"] not in formats:
            raise web.HTTPForbidden
        results = [{"url": None, "title": "An answer box"}, *RESULTS] if form["q"] in known else []
        return web.json_response({"results": results, "infoboxes": infoboxes, "unresponsive_engines": down})

    async def main():
        app = web.Application()
        app.router.add_post("/searx/search", answer)
        async with TestServer(app) as server:
            return await search(Searxng(SearchConfig(searxng_url=str(server.make_url("/searx/")))), query)

    return asyncio.run(main())


def refusal(status, message="refused", **headers):
    return status, {"detail": {"error": message}}, headers


def test_tavily(upstream):
    assert tavily(upstream, (200, {"query": "tides", "results": RESULTS, "response_time": 1.2}, {})) == HITS
    [seen] = upstream.seen
    assert (seen.path, seen.body) == ("/search", {"query": "tides", "max_results": 2})
    assert seen.headers["authorization"] == f"Bearer {KEY}"


@pytest.mark.parametrize(
    ("reply", "expected"),
    [
        (refusal(401, f"invalid API key {KEY}"), ("upstream_unauthorized", False, None)),
        (refusal(432), ("upstream_out_of_quota", False, None)),
        (refusal(433), ("upstream_out_of_quota", False, None)),
        (refusal(404), ("upstream_not_found", False, None)),
        (refusal(400, "Invalid topic."), ("upstream_rejected", False, None)),
        (refusal(429, **{"Retry-After": 7}), ("upstream_unavailable", True, 7)),
        (refusal(500), ("upstream_unavailable", True, None)),
        (HANG_UP, ("upstream_unavailable", True, None)),
        ((200, b"<html>Sign in</html>", {}), ("upstream_bad_reply", True, None)),
        ((200, {}, {}), ("upstream_bad_reply", True, None)),
    ],
)
def test_a_services_fault_is_a_failure(upstream, reply, expected):
    with pytest.raises(MeshError) as failure:
        tavily(upstream, reply)
    assert (failure.value.type, failure.value.retryable, failure.value.retry_after) == expected
    assert KEY not in failure.value.message


def test_a_refused_query_is_the_models_mistake(upstream):
    with pytest.raises(ToolError, match="Query is missing"):
        tavily(upstream, refusal(400, "Query is missing."))


def test_searxng_gets_the_query_without_its_control_prefixes():
    assert searxng("!!g <1 :fr café & site:a.test", known=["g 1 fr café & site:a.test"]) == HITS
    assert searxng("!!", known=[""]) == []


@pytest.mark.parametrize("query", ["P != NP", "a <= b < c", "x := 1", "css ::before <div>"])
def test_searxng_gets_operators_as_they_are(query):
    assert searxng(query, known=[query]) == HITS


def test_searxng_shows_an_infobox():
    box = {"infobox": "Tide", "id": None, "content": "The sea's rise.", "urls": [{"url": "https://pages.test/tide"}]}
    hits = searxng("tides", known=[], down=[["brave", "timeout"]], infoboxes=[box])
    assert hits == [("https://pages.test/tide", "Tide", "The sea's rise.")]


def test_searxng_tells_an_outage_from_a_query_without_hits():
    down = [["brave", "timeout"]]
    assert searxng("zzzz", known=[]) == searxng("zzzz", known=["wikipedia"], down=down) == []
    with pytest.raises(MeshError, match=r"engines do not answer.*brave"):
        searxng("tides", known=[], down=down)


def test_searxng_without_json_names_the_setting():
    with pytest.raises(MeshError, match=r"search\.formats"):
        searxng("tides", known=["tides"], formats=["html"])
