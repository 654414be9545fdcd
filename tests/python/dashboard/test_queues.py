"""Quota, budgets and the jobs that wait for them."""

import re

import pytest
from cluster import UNTIL_STOPPED, Namespace, kubectl, resource, shell_job
from playwright.sync_api import expect
from tab import Tab


def test_a_queue_shows_its_budget_and_when_a_job_should_start(
    namespace: Namespace, tab: Tab, request: pytest.FixtureRequest
) -> None:
    budget = {"resource": "cpu", "hours": 40, "period": "week"}
    of_memory = {"resource": "memory", "hours": 10 * 2**30, "period": "day"}
    spec = {"namespaces": [namespace.name], "quota": {"cpu": "50m"}, "budgets": [budget, of_memory]}
    namespace.apply(resource("slipway.dev/v1alpha1", "Queue", namespace.name, spec))
    request.addfinalizer(lambda: kubectl("delete", "queues.slipway.dev", namespace.name))
    tab.poll_often()
    page = tab.sign_in(f"queues?namespace={namespace.name}")
    queue = tab.region(namespace.name)
    expect(queue).to_contain_text("0 of 0.05")

    client = namespace.client
    first = client.submit(shell_job("first", UNTIL_STOPPED, active_deadline_seconds=3000))
    client.wait(first, "Running", timeout=180)
    client.submit(shell_job("second", UNTIL_STOPPED))
    expect(queue).to_contain_text("1 admitted · 1 waiting")
    expect(queue).to_contain_text(re.compile(r"CPU budget.* of 40 CPU-hours"))
    expect(tab.row("second")).to_contain_text(re.compile(r"in (4\d|50)m"))
    expect(queue).to_contain_text("of 10 GiB-hours")
    expect(tab.row("second")).to_contain_text("needs 0.05 cpu; 0 free")
    tab.screenshot("queues")
    tab.link("second").click()
    expect(tab.region("Status")).to_contain_text(
        re.compile(r"Position1Estimated startin (4\d|50)m")
    )
    tab.screenshot("queued")

    tab.link("Overview").click()
    expect(tab.region("Use")).to_contain_text(namespace.name)
    expect(tab.region("Running now")).to_contain_text("first")
    tab.link("7 days").click()
    for chart in ["Use", "Waiting"]:
        expect(tab.region(chart).get_by_role("img")).to_have_count(7)
    tab.region("Waiting").get_by_role("img").last.focus()
    page.keyboard.press("ArrowLeft")
    expect(tab.region("Waiting").get_by_role("img").nth(5)).to_be_focused()
    tab.screenshot("week")


def test_lent_quota_is_not_free_and_a_job_in_no_queue_is_listed(
    namespace: Namespace, tab: Tab, request: pytest.FixtureRequest
) -> None:
    lender, borrower = f"{namespace.name}-lender", f"{namespace.name}-borrower"
    for name, cpu in [(lender, "80m"), (borrower, "0")]:
        spec = {"namespaces": [namespace.name], "pool": namespace.name, "quota": {"cpu": cpu}}
        namespace.apply(resource("slipway.dev/v1alpha1", "Queue", name, spec))
    request.addfinalizer(lambda: kubectl("delete", "queues.slipway.dev", lender, borrower))
    tab.poll_often()
    tab.sign_in(f"queues?namespace={namespace.name}")
    expect(tab.region(borrower)).to_be_visible()
    for name, queue in [("guest", borrower), ("stray", "nowhere")]:
        job = shell_job(name, UNTIL_STOPPED)
        job.metadata.labels = {"slipway.dev/queue": queue}
        namespace.client.submit(job)
    expect(tab.region(borrower)).to_contain_text("0.05 borrowed")
    expect(tab.region(lender)).to_contain_text("0.03 free · 0.05 lent")
    expect(tab.region("In no queue").locator("tbody tr")).to_contain_text(
        ['"nowhere", which does not exist']
    )
    tab.screenshot("lent")
    tab.link("stray").click()
    expect(tab.region("Status")).to_contain_text("Correct its label")
