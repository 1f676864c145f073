"""Which changes to a folder count, and that looking for them reads no file."""

import contextlib
import sqlite3

import pytest

from ng_core import file_watch
from ng_core.digests import path_digest
from ng_core.file_watch import FileWatch
from ng_core.fingerprint import WatchedPath


def watching(path):
    watch = FileWatch({"data": WatchedPath(path=str(path), digest=path_digest(path))})
    assert watch.changes(()) == {}
    return watch


@pytest.mark.parametrize(
    ("name", "change"),
    [("a", lambda file: file.write_text("2")), ("a", lambda file: file.unlink()), ("b", lambda file: file.touch())],
)
def test_an_edited_removed_or_new_file_is_named_even_after_that_is_undone(tmp_path, name, change):
    (tmp_path / "a").write_text("1")
    watch = watching(tmp_path)
    change(tmp_path / name)
    assert watch.changes(()) == {"data": str(tmp_path / name)}
    (tmp_path / "a").write_text("1")
    (tmp_path / "b").unlink(missing_ok=True)
    assert watch.changes(()) == {"data": str(tmp_path / name)}


def test_a_touched_file_is_read_once_and_is_no_change(tmp_path, monkeypatch):
    (tmp_path / "a").write_text("1")
    watch, reads = watching(tmp_path), []
    monkeypatch.setattr(file_watch, "path_digest", lambda *given: reads.append(given) or path_digest(*given))
    assert (watch.changes(()), len(reads)) == ({}, 0)
    (tmp_path / "b").write_text("1")
    (tmp_path / "b").replace(tmp_path / "a")
    assert (watch.changes(()), watch.changes(()), len(reads)) == ({}, {}, 1)


@pytest.mark.parametrize("watched", ["", "shop.db"])
def test_reading_a_database_is_no_change_and_writing_to_its_log_is(tmp_path, watched):
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.executescript("pragma journal_mode=wal; create table prices (n)")
    watch = watching(tmp_path / watched)
    with contextlib.closing(sqlite3.connect(tmp_path / "shop.db")) as database:
        database.execute("select * from prices").fetchall()
        assert (tmp_path / "shop.db-wal").exists()
        assert watch.changes(()) == {}
        database.executescript("insert into prices values (1)")
        assert watch.changes(()) == {"data": str(tmp_path / "shop.db-wal")}
