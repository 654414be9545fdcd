"""Themes and narrow screens."""

import re

from cluster import Namespace
from history import report
from playwright.sync_api import expect
from tab import Tab

# What is cut off by the screen's edge, or is reached only by scrolling sideways.
OUT_OF_REACH = """() => [...document.querySelectorAll("a, button, select, td, .card")]
  .filter((element) => element.getBoundingClientRect().right > innerWidth)
  .map((element) => element.textContent)"""


def test_the_theme_follows_the_system_until_it_is_chosen(tab: Tab) -> None:
    light, dark = "rgb(246, 248, 250)", "rgb(12, 17, 23)"
    page = tab.sign_in("jobs")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.get_by_role("button", name="Switch theme").click()
    page.reload()
    expect(page.locator("body")).to_have_css("background-color", dark)
    expect(page.get_by_role("search")).to_be_visible()
    tab.screenshot("dark")
    page.keyboard.type("t")
    expect(page.locator("body")).to_have_css("background-color", light)
    page.emulate_media(color_scheme="dark")
    expect(page.locator("body")).to_have_css("background-color", dark)


def test_everything_is_in_reach_on_a_phone(namespace: Namespace, tab: Tab) -> None:
    uid = report(namespace, f"a-{'very-' * 11}long-name", "unbroken" * 7)
    tab.page.set_viewport_size({"width": 390, "height": 800})
    for name, route in [("overview", ""), ("jobs", "jobs"), ("job", f"jobs/{uid}")]:
        page = tab.sign_in(f"{route}?namespace={namespace.name}")
        expect(page).to_have_title(re.compile("^a-very" if name == "job" else f"^{name.title()} "))
        expect(page.locator("td").first).to_be_visible()
        assert page.evaluate(OUT_OF_REACH) == []
        assert page.evaluate("() => document.documentElement.scrollWidth") == 390
        tab.screenshot(f"narrow-{name}")
