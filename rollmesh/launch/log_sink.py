"""What a launcher needs from whoever shows its servers' logs."""

from typing import Protocol

from ng_core.scrubbing import Scrubber


class LogSink(Protocol):
    # A launcher replaces it with one that also knows the mesh token.
    scrub: Scrubber

    def clean(self, text: str) -> str:
        """Return the text without secrets, and with its control characters spelt out."""

    def server_line(self, name: str, line: str) -> None:
        """Show one line of a server's log."""
