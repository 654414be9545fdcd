"""What the page says when something is wrong, and how it recovers."""

import signal
import uuid

import pytest
from cluster import Namespace
from history import report
from own_server import OwnServer
from playwright.sync_api import expect
from tab import Tab


def test_errors_say_what_is_wrong_and_an_outage_passes(namespace: Namespace, tab: Tab) -> None:
    report(namespace, "kept", "kept")
    tab.poll_often()
    page = tab.sign_in("nowhere")
    expect(page.get_by_text("There is no such page")).to_be_visible()
    tab.go(f"jobs/{uuid.uuid4()}")
    expect(page.get_by_role("alert")).to_contain_text("History has no job")
    tab.go("jobs?labelSelector=a%20in%20(")
    expect(page.get_by_role("alert")).to_contain_text("labelSelector")
    expect(page.get_by_label("Labels")).to_have_value("a in (")

    tab.go(f"jobs?namespace={namespace.name}")
    expect(tab.row("kept")).to_be_visible()
    page.route("**/api/v1/**", lambda route: route.abort())
    expect(page.get_by_role("alert")).to_contain_text("This page may be out of date")
    expect(tab.row("kept")).to_be_visible()
    tab.screenshot("outage")
    page.unroute("**/api/v1/**")
    expect(page.get_by_role("alert")).to_have_count(0)

    page.route("**/api/v1/**", lambda route: route.abort())
    page.reload()
    expect(page.get_by_role("alert")).to_contain_text("Cannot reach Slipway")
    page.unroute("**/api/v1/**")
    expect(tab.row("kept")).to_be_visible()


@pytest.mark.slow
def test_a_hung_server_and_one_without_nats_are_not_called_live(
    namespace: Namespace, tab: Tab, server: OwnServer
) -> None:
    report(namespace, "kept")
    tab.page.clock.install()
    page = tab.sign_in(f"?namespace={namespace.name}")
    connection, figures = page.locator(".connection"), page.get_by_text("0 succeeded · 1 failed")
    expect(figures).to_be_visible()
    expect(connection).to_contain_text("Live")

    server.process.send_signal(signal.SIGSTOP)
    page.clock.run_for(15_000)
    expect(page.get_by_role("alert")).to_contain_text("slow to answer")
    expect(connection).to_contain_text("Reconnecting")
    tab.go("?namespace=default")
    expect(page.get_by_text("Namespace default")).to_be_visible()
    assert figures.count() == 0
    tab.go(f"?namespace={namespace.name}")
    server.process.send_signal(signal.SIGCONT)
    expect(figures).to_be_visible()
    expect(connection).to_contain_text("Live")

    server.cut_off_from_nats()
    expect(page.get_by_role("alert")).to_contain_text("NATS")
    expect(connection).to_contain_text("Reconnecting")
    tab.screenshot("without-nats")
    server.has_nats = True
    expect(connection).to_contain_text("Live")
    expect(page.get_by_role("alert")).to_have_count(0)
