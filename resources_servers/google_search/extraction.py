"""A page's text. Run as a program, this is the process in which `Browser` reads pages from the web."""

import json
import signal
import sys
import warnings
from contextlib import suppress

# Importing trafilatura prints this about its downloader, which we don't use.
warnings.filterwarnings("ignore", "SOCKS support in urllib3")


def decode(data: bytes, charset: str | None = None) -> str:
    from trafilatura.utils import detect_encoding

    with suppress(LookupError, ValueError):  # A web server may name any charset.
        return data.decode(charset or detect_encoding(data)[0], errors="replace").removeprefix("\ufeff")
    return data.decode(errors="replace")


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
        text = decode(data, charset)
        text = from_html(text)[1] if is_html else text
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(text), flush=True)


if __name__ == "__main__":
    _serve()
