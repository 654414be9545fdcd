"""Signing in, what a reader is offered, and text that must stay text."""

import os
from urllib.parse import quote

import httpx
import pytest
import yaml
from cluster import Namespace, shell_job
from history import report
from playwright.sync_api import Error, expect
from tab import Tab

import slipway

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)</script><u>text</u>'


def test_signing_in_and_out(namespace: Namespace, tab: Tab) -> None:
    page = tab.page
    tab.go("jobs?phase=Failed")
    field = page.get_by_label("Token")
    expect(field).to_be_focused()
    field.fill("wrong")
    field.press("Enter")
    expect(page.get_by_role("alert")).to_contain_text("does not accept this token")
    tab.screenshot("sign-in")

    field.fill(f"Bearer {namespace.token('get,list,watch')} ")
    field.press("Enter")
    expect(page.get_by_text("No job matches")).to_be_visible()
    expect(page.get_by_label("Namespace")).to_have_value(namespace.name)
    # Its next reader may have other namespaces.
    assert page.url.endswith(f"#/jobs?phase=Failed&namespace={namespace.name}")
    expect(page.get_by_role("option", name="All namespaces")).to_have_count(0)
    tab.go("jobs?namespace=kube-system")
    expect(page.get_by_role("alert")).to_contain_text("You do not have access")
    tab.screenshot("forbidden")

    page.get_by_role("button", name="Sign out").click()
    page.reload()
    expect(field).to_be_visible()
    tab.sign_in("queues")
    expect(page.get_by_role("heading", name="Queues", exact=True)).to_be_visible()
    assert page.url == f"{tab.url}/#/queues"


def test_a_proxy_s_header_signs_in_and_other_sites_cannot_use_it(
    namespace: Namespace, tab: Tab
) -> None:
    job = namespace.client.submit(shell_job("theirs", "true", suspend=True))
    namespace.client.wait(job, "Suspended", timeout=180)
    bearer = {"Authorization": f"Bearer {namespace.token('get,list,watch')}"}
    tab.page.set_extra_http_headers(bearer)
    tab.go("jobs")
    tab.link("theirs").click()
    expect(tab.page.get_by_role("button", name="Sign out")).to_have_count(0)
    tab.go(f"jobs/{job.uid}?tab=logs")
    expect(tab.page.get_by_role("alert")).to_contain_text("pods/log")

    with httpx.Client(base_url=tab.url, trust_env=False, timeout=60) as http:
        http.headers["Authorization"] = f"Bearer {os.environ['SLIPWAY_TOKEN']}"
        resume = f"/api/v1/jobs/{job.uid}/resume"
        assert http.post(resume, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
        assert http.post(resume, headers={"Sec-Fetch-Site": "same-origin"}).status_code == 204


def test_only_the_actions_that_a_reader_may_take_are_offered(
    namespace: Namespace, tab: Tab
) -> None:
    job = namespace.client.submit(shell_job("theirs", "true", suspend=True))
    namespace.client.wait(job, "Suspended", timeout=180)
    buttons = tab.page.locator(".heading").get_by_role("button")
    for verbs, offered in [("get,list,watch,delete", ["Delete"]), ("get,list,watch", [])]:
        tab.sign_in(f"jobs/{job.uid}", namespace.token(verbs))
        expect(buttons).to_have_text(offered)
        expect(tab.page.locator(".tabs a")).to_have_text(["Summary", "Lineage", "Manifest"])
    tab.sign_in(f"jobs/{job.uid}")
    expect(buttons).to_have_text(["Resume", "Run again", "Delete"])

    tab.page.get_by_role("button", name="Run again").click()
    tab.page.get_by_role("dialog").get_by_label("Name").fill("theirs")
    tab.page.keyboard.press("Enter")
    expect(tab.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("exists")
    tab.screenshot("refused-change")


def test_markup_stays_text(namespace: Namespace, tab: Tab) -> None:
    forged = report(namespace, MARKUP, MARKUP)
    manifest = shell_job("loud", f"echo '{MARKUP}' | tee /dev/termination-log; exit 1")
    awkward = [MARKUP, "no", "1e3", "", " a\n b", "a\n\n# b: c\n", "a\u2028b\x85", "a: b", "\n\nb"]
    manifest.metadata.annotations = {f"n{at}": text for at, text in enumerate(awkward)}
    job = namespace.client.submit(manifest)
    with pytest.raises(slipway.JobFailed):
        namespace.client.wait(job, timeout=180)

    page = tab.sign_in(f"jobs?namespace={namespace.name}")
    for route, place in [
        (f"jobs?namespace={namespace.name}", "td .row-link"),
        (f"?namespace={namespace.name}", ".meter-text"),
        (f"jobs/{forged}", "h1"),
        (f"jobs/{forged}", ".chip"),
        (f"jobs/{forged}", ".callout h2"),
        (f"jobs/{forged}?tab=lineage", ".step"),
        (f"jobs/{job.uid}", ".excerpt"),
        (f"jobs/{job.uid}?tab=logs", ".log"),
        (f"jobs?phase={quote(MARKUP)}", "option"),
        (f"jobs/{job.uid}?tab=manifest", ".code:not(.log)"),
    ]:
        tab.go(route)
        expect(page.locator(place).filter(has_text=MARKUP[1:]).first).to_be_attached()
        expect(page.locator("main :is(img, script, u)")).to_have_count(0)
        if place == "h1":
            tab.screenshot("markup")
    shown = yaml.safe_load(page.locator(".code").text_content() or "")
    assert shown["metadata"]["annotations"] == manifest.metadata.annotations
    # Even a slip in the dashboard's own code could not turn a string into markup.
    with pytest.raises(Error, match="TrustedHTML"):
        page.evaluate("() => { document.body.innerHTML = '<u>text</u>' }")
    tab.faults = [fault for fault in tab.faults if "TrustedHTML" not in fault]
