"""Users' reports on the disk, in the order of their arrival. A completion has at most one."""

import sqlite3
from pathlib import Path

from ng_core.jsontext import Json, dumps, loads
from ng_core.protocol.errors import UsageError

FORMAT_VERSION = 1
_TABLE = """CREATE TABLE IF NOT EXISTS reports (
    number INTEGER PRIMARY KEY, id TEXT NOT NULL, choice INTEGER NOT NULL, report TEXT NOT NULL, UNIQUE (id, choice))"""


class ReportLog:
    """For one thread at a time. Numbers go on after `used`, also if someone has deleted the reports up to there."""

    def __init__(self, path: Path, used: int) -> None:
        self.path = path
        try:
            # Each statement is a transaction. With EXTRA it outlives a power cut as soon as it has returned.
            self._db = sqlite3.connect(path, isolation_level=None, check_same_thread=False)
            self._db.execute("PRAGMA synchronous = EXTRA")
            if self._db.execute("PRAGMA user_version").fetchone()[0] > FORMAT_VERSION:
                raise UsageError(f"{path} is from a newer Rollmesh; upgrade to go on with it")
            self._db.execute(_TABLE)
            self._db.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
            query = "SELECT count(*), max(number) FROM reports WHERE number > ?"
            self.unused_at_start, last = self._db.execute(query, (used,)).fetchone()
        except sqlite3.Error as error:
            raise UsageError(f"can't use {path}: {error}") from None
        self._last: int = last or used

    def add(self, id: str, choice: int, report: Json) -> bool:
        """False if the completion has one already, which then stands."""
        values = (self._last + 1, id, choice, dumps(report).decode())
        added = self._db.execute("INSERT OR IGNORE INTO reports VALUES (?, ?, ?, ?)", values).rowcount
        self._last += added
        return bool(added)

    def get(self, id: str, choice: int) -> Json | None:
        found = self._db.execute("SELECT report FROM reports WHERE id = ? AND choice = ?", (id, choice)).fetchone()
        return loads(found[0]) if found else None

    def after(self, number: int, count: int) -> dict[int, Json]:
        query = "SELECT number, report FROM reports WHERE number > ? ORDER BY number LIMIT ?"
        return {number: loads(report) for number, report in self._db.execute(query, (number, count))}
