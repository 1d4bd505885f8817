import contextlib
import os
import shutil

import httpx
import pytest
from playwright.sync_api import sync_playwright

from langgraph_nappai import InMemoryChatMemory, InMemoryCheckpointer


@pytest.fixture(scope="module")  # while Playwright is up, its event loop bars every async test
def browser():
    program = shutil.which("chromium")
    if not program:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("install Chromium")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def ram():
    return InMemoryCheckpointer(history=InMemoryChatMemory())


@pytest.fixture
def serve():
    with contextlib.ExitStack() as stack:
        yield lambda saver, graph=None: stack.enter_context(saver.serve(graph)).url


@pytest.fixture
def visit(browser):
    """Opens tabs. None of them may break the content security policy or leave the page's origin."""
    faults = []
    with browser.new_context() as context:

        def visit(url):
            tab, origin = context.new_page(), url.partition("?")[0]
            tab.set_default_timeout(15_000)
            tab.on("console", lambda said: "Policy" in said.text and faults.append(said.text))
            tab.on("request", lambda sent: sent.url.startswith(origin) or faults.append(sent.url))
            tab.goto(url)
            return tab

        yield visit
    assert faults == []


@pytest.fixture
def client(serve):
    """Makes HTTP clients that send the token."""
    with contextlib.ExitStack() as stack:

        def client(saver, graph=None):
            base, _, token = serve(saver, graph).partition("?token=")
            made = httpx.Client(
                base_url=base, params={"token": token}, follow_redirects=True, timeout=60
            )
            return stack.enter_context(made)

        yield client
