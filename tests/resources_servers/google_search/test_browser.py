"""Every URL here leads to a server that the test started, or is refused before any look-up."""

import asyncio
import gzip
import shutil
import socket
import ssl
import subprocess
import sys
import time
from contextlib import aclosing

import psutil
import pytest

from ng_core import ToolError
from ng_core.protocol.errors import MeshError
from resources_servers.google_search.browser import Browser
from resources_servers.google_search.config import SearchConfig
from tests.support.project import REPOSITORY
from tests.support.upstream import HANG_UP, Upstream

HTML, PLAIN = {"Content-Type": "text/html"}, {"Content-Type": "text/plain"}
STORY = "The keeper climbed the tower every evening and wound the clock that turned the lamp. " * 5
ARTICLE = f"<html><body><nav><a href='/'>Menu</a></nav><script>x()</script><article><p>{STORY}</p></article></body>"


class Neighbour(Upstream):
    def server_bind(self):
        self.server_address = ("127.0.0.2", 0)
        super().server_bind()


def browse(*urls, **fields):
    """What the model is told for each URL."""

    async def read(browser, url):
        try:
            return await browser.read(url)
        except ToolError as error:
            return f"error: {error}"

    async def main():
        async with aclosing(Browser(SearchConfig(**{"allowed_networks": ["127.0.0.1"], **fields}))) as browser:
            return [await read(browser, url) for url in urls]

    return asyncio.run(main())


def serve(server, **pages):
    server.behave = lambda seen: pages[seen.path[1:]]
    return [f"{server.origin}/{name}" for name in pages]


def test_pages(upstream):
    cases = {
        "article": ((200, ARTICLE.encode(), HTML), STORY.strip()),
        "moved": ((302, b"", {"Location": "article"}), STORY.strip()),
        "zipped": ((200, gzip.compress(b"a < b"), PLAIN | {"Content-Encoding": "gzip"}), "a < b"),
        "latin": ((200, b"<p>caf\xe9</p>", {"Content-Type": "text/html; charset=latin-1"}), "café"),
        "declared": ((200, b"<meta charset=latin-1><p>se\xf1or</p>", HTML), "señor"),
        "undeclared": ((200, b"se\xf1or", PLAIN), "se\ufffdor"),
        "odd": ((200, b"fine", {"Content-Type": "text/plain; charset=nonsense"}), "fine"),
        "surrogate": ((200, b"<p>fine+2AA-</p>", {"Content-Type": "text/html; charset=utf-7"}), "fine"),
        "empty": ((200, b"", HTML), "No text found."),
        "long": ((200, b"x" * 501, PLAIN), "x" * 500 + "\n[Cut after 500 characters]"),
    }
    urls = serve(upstream, **{name: reply for name, (reply, _) in cases.items()})
    assert browse(*urls, max_page_chars=500) == [text for _, text in cases.values()]


@pytest.mark.parametrize(
    ("reply", "told"),
    [
        ((404, b"gone", HTML), "HTTP status 404"),
        ((200, b"%PDF", {"Content-Type": "application/pdf"}), "is application/pdf"),
        ((200, b"x" * 20_001, PLAIN), "larger than 20000 bytes"),
        ((200, gzip.compress(b"x" * 5_000_000), PLAIN | {"Content-Encoding": "gzip"}), "larger than 20000 bytes"),
        ((200, b"not gzip", PLAIN | {"Content-Encoding": "gzip"}), "can't be loaded"),
        ((200, b"never ends", PLAIN | {"Content-Length": 99}), "too long to load"),
        ((302, b"", {"Location": "/page"}), "more than 5 times"),
        ((302, b"", {"Location": "file:///page"}), "must start with http"),
        (HANG_UP, "can't be loaded"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_page_is_a_tool_result(upstream, reply, told):
    [result] = browse(*serve(upstream, page=reply), max_page_bytes=20_000, browse_timeout=0.3 if "long" in told else 20)
    assert result.startswith("error: ") and told in result


def test_a_bad_url_is_a_tool_result(upstream):
    urls = [
        "",
        "no url",
        "http://",
        "http://[",
        "file:///page",
        f"{upstream.origin}999999",
        upstream.origin + "/x" * 5000,
    ]
    assert all(result.startswith("error: ") for result in browse(*urls))
    assert upstream.seen == []


def test_loopback_is_refused_however_it_is_spelt(upstream):
    hosts = ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.0.0.1", "[::ffff:127.0.0.1]"]
    results = browse(*(f"http://{host}:{upstream.server_port}/" for host in hosts), allowed_networks=[])
    assert set(results) == {"error: the URL leads to a private address, which is refused"}
    assert upstream.seen == []


def test_a_redirect_is_checked_too(upstream):
    with Neighbour() as neighbour:
        serve(neighbour, inner=(200, b"internal", PLAIN))
        [url] = serve(upstream, out=(302, b"", {"Location": f"http://127.0.0.2:{neighbour.server_port}/inner"}))
        assert "private address" in browse(url)[0]
        assert (len(upstream.seen), neighbour.seen) == (1, [])
        assert browse(url, allowed_networks=["127.0.0.0/8"]) == ["internal"]


@pytest.fixture
def name_server(monkeypatch):
    """Gives 127.0.0.1 for `pages.test` once, and a refused address from then on."""
    answers, real = iter(["127.0.0.1"]), socket.getaddrinfo

    def look_up(host, *rest):
        return real(next(answers, "127.0.0.2") if host == "pages.test" else host, *rest)

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    monkeypatch.setenv("no_proxy", "pages.test")


def test_it_connects_to_the_address_that_it_checked(upstream, name_server):
    serve(upstream, page=(200, b"first", PLAIN))
    host = f"pages.test:{upstream.server_port}"
    assert browse(f"http://{host}/page") == ["first"]
    assert upstream.seen[0].headers["host"] == host


def test_a_proxy_is_given_the_checked_address(upstream, name_server, monkeypatch):
    monkeypatch.setenv("no_proxy", "other.test")
    monkeypatch.setenv("http_proxy", upstream.origin)
    upstream.behave = lambda seen: (200, seen.path.encode(), PLAIN)
    assert browse(f"http://pages.test:{upstream.server_port}/page") == [f"{upstream.origin}/page"]


@pytest.mark.skipif(not shutil.which("openssl"), reason="needs openssl")
def test_a_certificate_is_checked_against_the_urls_name(tmp_path, monkeypatch):
    key, certificate = tmp_path / "key.pem", tmp_path / "certificate.pem"
    make = "openssl req -x509 -newkey ed25519 -nodes -subj /CN=localhost -addext subjectAltName=DNS:localhost"
    subprocess.run([*make.split(), "-keyout", key, "-out", certificate], check=True, capture_output=True)
    context, site = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER), Upstream()
    context.load_cert_chain(certificate, key)
    site.socket = context.wrap_socket(site.socket, server_side=True)
    serve(site, page=(200, b"secure", PLAIN))
    # aiohttp reads SSL_CERT_FILE when it is imported.
    monkeypatch.setenv("SSL_CERT_FILE", str(certificate))
    call = "browse(*sys.argv[1:], allowed_networks=['127.0.0.1', '::1'])"
    script = f"import sys; from {__name__} import browse; print(*{call})"
    with site:
        urls = [f"https://{host}:{site.server_port}/page" for host in ("localhost", "127.0.0.1")]
        told = subprocess.check_output([sys.executable, "-c", script, *urls], text=True, cwd=REPOSITORY)
    assert told == "secure error: the page can't be loaded (ClientConnectorCertificateError)\n"


def test_a_costly_page_ends_in_time_and_stalls_nothing(upstream):
    costly = "<html><body>" + "<div><p>word <a href='x'>link</a></p></div>" * 100_000
    urls = serve(upstream, costly=(200, costly.encode(), HTML), next=(200, b"fine", PLAIN))

    async def main():
        async with aclosing(Browser(SearchConfig(allowed_networks=["127.0.0.1"], browse_timeout=2))) as browser:
            reading, pauses = asyncio.create_task(browser.read(urls[0])), []
            while not reading.done():
                start = time.thread_time()
                await asyncio.sleep(0.01)
                pauses.append(time.thread_time() - start)
            with pytest.raises(ToolError, match="too complex"):
                await reading
            assert max(pauses) < 0.5 and len(pauses) > 20
            assert await browser.read(urls[1]) == "fine"

    asyncio.run(main())


def test_an_extractor_killed_from_outside_is_a_failure(upstream):
    [url] = serve(upstream, page=(200, b"fine", PLAIN))
    earlier = set(psutil.Process().children())

    async def main():
        async with aclosing(Browser(SearchConfig(allowed_networks=["127.0.0.1"]))) as browser:
            reading = asyncio.create_task(browser.read(url))
            while not (started := set(psutil.Process().children()) - earlier):
                await asyncio.sleep(0)
            # It is stopped before it has the page, so it can't have answered when it is killed.
            (extractor := started.pop()).suspend()
            await asyncio.wait([reading], timeout=0.1)
            extractor.kill()
            await reading

    with pytest.raises(MeshError) as failure:
        asyncio.run(main())
    assert (failure.value.type, failure.value.retryable) == ("extractor_lost", True)


def test_a_dead_site_is_a_tool_result_and_a_dead_network_a_failure():
    async def main(first, second, dead):
        async with aclosing(Browser(SearchConfig(allowed_networks=["127.0.0.1"]))) as browser:
            for site in (first, second):
                site.behave = lambda seen: (200, b"fine", PLAIN) if seen.path == "/page" else (404, b"", PLAIN)
                assert await browser.read(f"{site.origin}/page") == "fine"
            dead.behave = second.behave = lambda seen: HANG_UP
            with pytest.raises(ToolError, match="can't be loaded"):
                await browser.read(dead.origin)
            first.behave = lambda seen: HANG_UP
            with pytest.raises(MeshError, match="no route out") as failure:
                await browser.read(dead.origin)
            assert failure.value.retryable

    with Upstream() as first, Upstream() as second, Upstream() as dead:
        asyncio.run(main(first, second, dead))


def test_an_unknown_host_is_a_tool_result_and_a_dns_outage_a_failure(monkeypatch):
    def look_up(host, *rest):
        if host == "slow.test":
            time.sleep(0.2)
        raise socket.gaierror(socket.EAI_AGAIN if host == "outage.test" else socket.EAI_NONAME, "no address")

    monkeypatch.setattr(socket, "getaddrinfo", look_up)
    assert browse("http://unknown.test/") == ["error: the URL's host is not known"]
    for host, seconds in (("outage.test", 20), ("slow.test", 0.1)):
        with pytest.raises(MeshError, match="DNS gave no answer") as failure:
            browse(f"http://{host}/", browse_timeout=seconds)
        assert failure.value.retryable


def test_a_page_that_times_out_on_a_stalled_machine_is_a_failure(upstream):
    [url] = serve(upstream, page=(200, b"fine", PLAIN))

    async def main():
        async with aclosing(Browser(SearchConfig(allowed_networks=["127.0.0.1"], browse_timeout=1))) as browser:
            reading = asyncio.create_task(browser.read(url))
            for _ in range(2):  # The download has begun, and its clock runs.
                await asyncio.sleep(0)
            time.sleep(1.3)
            await reading

    with pytest.raises(MeshError, match="too busy") as failure:
        asyncio.run(main())
    assert failure.value.retryable
