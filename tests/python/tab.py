"""A browser tab that notes whatever the dashboard must never do."""

import os
from pathlib import Path

from playwright.sync_api import ConsoleMessage, Locator, Page, Request

# In milliseconds. It is only ever spent on a test that fails.
PATIENCE = 180_000


class Tab:
    def __init__(self, page: Page) -> None:
        self.page = page
        self.url = os.environ["SLIPWAY_URL"]
        self.faults: list[str] = []
        page.set_default_timeout(PATIENCE)
        page.on("pageerror", lambda error: self.faults.append(f"uncaught: {error.stack}"))
        page.on("dialog", lambda dialog: self.faults.append(f"a script opened: {dialog.message}"))
        page.on("console", self._on_console)
        page.on("request", self._on_request)

    def _on_console(self, message: ConsoleMessage) -> None:
        # Breaches of the content security policy arrive here. Refused calls are the page's to show.
        if message.type == "error" and "/api/v1/" not in message.location["url"]:
            self.faults.append(f"console: {message.text}")

    def _on_request(self, request: Request) -> None:
        if not request.url.removeprefix("blob:").startswith(f"{self.url}/"):
            self.faults.append(f"outside request: {request.url}")

    def sign_in(self, route: str, token: str | None = None) -> Page:
        """By a link, as the demo prints one."""
        token = token or os.environ["SLIPWAY_TOKEN"]
        self.page.goto(f"{self.url}/#/{route}{'&' if '?' in route else '?'}token={token}")
        return self.page

    def go(self, route: str) -> None:
        self.page.goto(f"{self.url}/#/{route}")

    def region(self, name: str) -> Locator:
        return self.page.get_by_role("region", name=name, exact=True)

    def link(self, name: str) -> Locator:
        return self.page.get_by_role("link", name=name, exact=True).first

    def row(self, name: str) -> Locator:
        return self.page.get_by_role("row").filter(has=self.link(name))

    def confirm(self, verb: str) -> None:
        self.page.get_by_role("main").get_by_role("button", name=verb).click()
        self.page.get_by_role("dialog").get_by_role("button", name=verb).click()

    def poll_often(self) -> None:
        """Before the first page: makes it load every half second what no event announces."""
        faster = "(act, ms) => real(act, ms === 5000 ? 500 : ms)"
        self.page.add_init_script(f"{{ const real = setTimeout; window.setTimeout = {faster} }}")

    def screenshot(self, name: str) -> None:
        self.page.screenshot(path=Path(os.environ["SCREENSHOTS"], f"{name}.png"), full_page=True)
