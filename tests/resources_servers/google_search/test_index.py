import asyncio
import re
from contextlib import closing

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ng_core.protocol.errors import UsageError
from resources_servers.google_search.documents import Document, read_documents
from resources_servers.google_search.index import Index

DOCUMENTS = [
    Document("local://a", "Harbour", "The island has a harbour, and the island has boats."),
    Document("local://b", "Towers", "The island has two lighthouses."),
    Document("local://c", "Trains", "Nothing runs to Zürich."),
]


def found(query, count=5):
    with closing(Index(DOCUMENTS, 1000)) as index:
        return [hit.url[-1] for hit in asyncio.run(index.search(query, count))]


def test_ranking():
    assert found("island lighthouse") == ["b", "a"]
    assert found("island lighthouse", 1) == found("TOWER") == found('title:"towers* NOT (') == ["b"]
    assert found("zurich") == found("Zu\u0308rich") == ["c"]
    assert found("volcano") == found("?!") == []


@pytest.mark.parametrize(
    ("text", "query"),
    [
        ("这座灯塔建于1871年。", "灯塔是哪一年建的"),
        ("島には灯台があります。", "灯台"),
        ("เกาะนี้มีประภาคารสองแห่ง", "ประภาคาร"),
    ],
)
def test_text_without_spaces_is_found(text, query):
    wanted = Document("local://wanted", "", text)
    with closing(Index([*DOCUMENTS, Document("local://other", "", "塔下有灯。"), wanted], 1000)) as index:
        assert asyncio.run(index.search(query, 5)) == [wanted]
        assert asyncio.run(index.read(wanted.url)) == text


@settings(max_examples=30)
@given(st.text())
@example('a" OR \0 NEAR(')
def test_no_query_is_a_syntax_error(query):
    assert set(found(query)) <= {"a", "b", "c"}


@given(st.text("ab \n", min_size=1).filter(str.strip), st.integers(1, 12))
def test_pages_lead_through_the_whole_document(text, size):
    with closing(Index([Document("local://a", "", text)], size)) as index:
        url, pages = "local://a", []
        while url:
            page, url = re.fullmatch(r"(?s)(.*?)(?:\n\[Continues at (.*)\])?", asyncio.run(index.read(url))).groups()
            pages.append(page)
    assert max(map(len, pages)) <= size
    assert "".join("".join(pages).split()) == "".join(text.split())


def test_a_folder(project):
    project.write("docs/deep/a b.MD", "\ufeff# Café\r\nOpen daily.")
    project.write("docs/page.html", "<html><title>Tides</title><body><script>x()</script><p>High at six.</p></body>")
    project.write("docs/.git/notes.txt", "hidden")
    project.write("docs/logo.png", "pixels")
    (project.folder / "docs/wide.txt").write_text("Grüße aus Köln", encoding="utf-16")
    assert list(read_documents(project.folder / "docs")) == [
        ("local://deep/a b.MD", "Café", "# Café\nOpen daily."),
        ("local://page.html", "Tides", "High at six."),
        ("local://wide.txt", "wide", "Grüße aus Köln"),
    ]


def test_an_encoding_is_declared_or_utf8(tmp_path):
    (tmp_path / "a.html").write_text('<meta charset="iso-8859-1"><p>señor niño</p>', encoding="latin-1")
    assert [document.text for document in read_documents(tmp_path)] == ["señor niño"]
    (tmp_path / "b.txt").write_text("señor niño", encoding="latin-1")
    with pytest.raises(UsageError, match=r"b\.txt is not valid utf-8 at byte 2; save it as UTF-8"):
        list(read_documents(tmp_path))


def test_a_dataset_file(project):
    file = project.write("docs.csv", "Title;URL;Text\nTides;wiki/tides;High at six.\n;;No name.\n")
    assert list(read_documents(file)) == [
        ("wiki/tides", "Tides", "High at six."),
        ("local://2", "Document 2", "No name."),
    ]


@pytest.mark.parametrize(
    ("name", "content", "told"),
    [
        ("other/a.md", "x", "no file or folder"),
        ("docs.jsonl/scan.pdf", "%PDF", "can't be searched, such as .*scan.pdf"),
        ("docs.jsonl/a.md", " ", "found no text"),
        ("docs.jsonl/a.md", "a\0b", "a.md is not text"),
        ("docs.jsonl", [{"body": "x"}], "needs a column named text"),
        ("docs.jsonl", '{"text": "x"}\n{broken\n', "docs.jsonl:2"),
        ("docs.jsonl", [{"text": "x", "url": "u"}] * 2, "two have the URL 'u'"),
    ],
)
def test_unusable_documents(project, name, content, told):
    project.write(name, content)
    with pytest.raises(UsageError, match=told):
        Index(read_documents(project.folder / "docs.jsonl"), 1000)
