"""These tests run in a sandbox, started by `tests/tests/cluster/python.rs`."""

import contextlib
import os
from collections.abc import Iterator

import pytest
from cluster import Namespace
from own_server import OwnServer
from playwright.sync_api import Browser, expect, sync_playwright
from tab import PATIENCE, Tab

expect.set_options(timeout=PATIENCE)


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line("markers", "slow: runs only with `cargo xtask test --full`")


@pytest.fixture
def namespace() -> Iterator[Namespace]:
    namespace = Namespace()
    yield namespace
    namespace.delete()


@pytest.fixture(scope="session")
def browser() -> Iterator[Browser]:
    with sync_playwright() as playwright:
        # Chromium's own calls home find no address.
        quiet = ["--disable-gpu", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
        yield playwright.chromium.launch(executable_path=os.environ["CHROMIUM"], args=quiet)


@pytest.fixture
def tab(browser: Browser, request: pytest.FixtureRequest) -> Iterator[Tab]:
    with browser.new_context(viewport={"width": 1360, "height": 860}, locale="en-GB") as context:
        tab = Tab(context.new_page())
        yield tab
        tab.screenshot(f"end-of-{request.node.name}")
        assert tab.faults == []


@pytest.fixture
def server(tab: Tab) -> Iterator[OwnServer]:
    """Takes the place of the sandbox's, for the tab."""
    with contextlib.closing(OwnServer()) as server:
        tab.url = server.url
        yield server
