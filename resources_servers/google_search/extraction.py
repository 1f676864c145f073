"""A page's text. Run as a program, this is the process in which `Browser` reads pages from the web."""

import json
import re
import signal
import sys
import warnings
from contextlib import suppress

from ng_core.datasets.records import marked_encoding

# Importing trafilatura prints this about its downloader, which we don't use.
warnings.filterwarnings("ignore", "SOCKS support in urllib3")

_OWN_CHARSET = re.compile(rb"""<(?:meta\s[^>]*?charset|\?xml\s[^>]*?encoding)\s*=\s*["']?([\w.:-]+)""", re.IGNORECASE)
_HEAD_BYTES = 4096


def declared_encoding(data: bytes, charset: str | None, *, is_html: bool) -> str:
    """As a browser ranks them: a byte-order mark, the server's charset, the page's own. Without any it is UTF-8."""
    own = _OWN_CHARSET.search(data[:_HEAD_BYTES]) if is_html or data.startswith(b"<?xml") else None
    for name in filter(None, (marked_encoding(data), charset, own and own[1].decode())):
        with suppress(LookupError, ValueError):  # Anything may be named, and base64 is a codec too.
            b" ".decode(name, errors="replace")
            return name
    return "utf-8"


def from_html(html: str) -> tuple[str, str]:
    """The title, and the text without menus and the like."""
    import trafilatura

    # It takes a fragment for something other than HTML.
    tree = trafilatura.load_html(html if "<html" in html.lower() else f"<html><body>{html}</body></html>")
    if tree is not None:
        with suppress(RecursionError):
            return " ".join(tree.findtext(".//title", "").split()), trafilatura.extract(tree) or ""
    return "", ""


def _serve() -> None:
    from_html("")  # The import is not the first page's time.
    while header := sys.stdin.buffer.readline():
        size, charset, is_html, seconds = json.loads(header)
        data = sys.stdin.buffer.read(size)
        # CPU time, so that a busy machine does not change what the model sees. The signal ends this process.
        signal.setitimer(signal.ITIMER_PROF, seconds)
        text = data.decode(declared_encoding(data, charset, is_html=is_html), errors="replace")
        text = from_html(text)[1] if is_html else text
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(text), flush=True)


if __name__ == "__main__":
    _serve()
