import re

import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def page(browser):
    """A test fails if its page throws, logs an error, or asks another machine for anything.

    A test that causes an error on purpose, as by stopping the server, sets `page.may_log` to a pattern for it.
    """
    page = browser.new_page(viewport={"width": 1440, "height": 900})
    page.may_log = None
    faults = []

    def note(message):
        if message.type == "error" and not (page.may_log and re.search(page.may_log, message.text)):
            faults.append(message.text)

    page.set_default_timeout(60_000)
    page.on("console", note)
    page.on("pageerror", lambda error: faults.append(error))
    page.on("request", lambda sent: re.match(r"(blob:)?http://127\.0\.0\.1:", sent.url) or faults.append(sent.url))
    yield page
    page.close()
    assert faults == []
