"""Run by the test of `slipway demo --keep`, in the sandbox that it leaves."""

import os

from playwright.sync_api import expect
from tab import Tab


def test_the_demo_s_link_opens_the_dashboard(tab: Tab) -> None:
    tab.page.goto(os.environ["DEMO_LINK"])
    expect(tab.page.get_by_text("1 succeeded · 0 failed")).to_be_visible()
    tab.screenshot("demo")
    tab.link("Jobs").click()
    tab.link("digits").click()
    tab.link("Logs").click()
    expect(tab.region("digits-master-0")).to_contain_text("accuracy")
