"""The lists of work, and finding something in them."""

import re
from typing import Any

import pytest
from cluster import Namespace, resource, shell_job
from history import report
from playwright.sync_api import expect
from tab import Tab


def test_a_batch_job_shows_as_itself_and_has_no_buttons(namespace: Namespace, tab: Tab) -> None:
    report(namespace, "own")
    report(namespace, "etl", kind="batch/v1/Job")
    tab.sign_in(f"jobs?namespace={namespace.name}")
    expect(tab.row("etl")).to_contain_text(f"{namespace.name} · Job")
    tab.page.reload()
    tab.page.get_by_label("Kind").select_option("Job")
    expect(tab.row("own")).to_have_count(0)
    tab.link("etl").click()
    expect(tab.page.get_by_text("Job (batch/v1)")).to_be_visible()
    expect(tab.page.get_by_role("button", name="Run again")).to_have_count(0)
    tab.screenshot("external")


def test_filters_live_in_the_url_and_the_keyboard_reaches_a_job(
    namespace: Namespace, tab: Tab
) -> None:
    for number in range(51):
        report(namespace, f"old-{number:02}", "old")
    namespace.client.submit(shell_job("held", "true", suspend=True))
    page = tab.sign_in(f"?namespace={namespace.name}")
    expect(page.get_by_text("0 succeeded · 51 failed")).to_be_visible()
    names = page.locator("td .row-link")

    page.keyboard.type("gj")
    page.get_by_label("Order").select_option("By name")
    expect(names.last).to_have_text("old-48")
    tab.link("Next page").click()
    expect(names).to_have_text(["old-49", "old-50"])

    page.keyboard.type("/")
    page.keyboard.press("Tab")
    page.keyboard.type("job=held\n")
    expect(names).to_have_text(["held"])
    assert page.url.endswith(
        f"#/jobs?namespace={namespace.name}&sort=name&labelSelector=job%3Dheld"
    )
    page.reload()
    expect(page.get_by_label("Labels")).to_have_value("job=held")
    page.get_by_label("Phase").select_option("Succeeded")
    expect(page.get_by_text("No job matches")).to_be_visible()
    page.go_back()
    expect(page.get_by_label("Phase")).to_have_value("")
    expect(names).to_have_text(["held"])

    page.keyboard.press("Escape")
    page.keyboard.type("j\n")
    expect(page).to_have_title("held · Slipway")
    page.keyboard.type("?")
    expect(page.get_by_role("dialog")).to_contain_text("Next row")
    tab.screenshot("keys")


def test_any_part_of_a_name_finds_a_job(namespace: Namespace, tab: Tab) -> None:
    for name in ["resnet-sweep-7", "bert-sweep-2", "whisper"]:
        report(namespace, name)
    page = tab.sign_in(f"?namespace={namespace.name}")
    expect(page.get_by_text("0 succeeded · 3 failed")).to_be_visible()
    page.keyboard.type("/")
    expect(page.get_by_label("Search")).to_be_focused()
    page.keyboard.type("T-SWEEP\n")
    expect(page.locator("td .row-link")).to_have_text(["bert-sweep-2", "resnet-sweep-7"])

    # The menu keeps the focus, and must not take the keys for the start of a namespace's name.
    page.get_by_label("Namespace").focus()
    page.keyboard.type("gq")
    expect(page).to_have_title("Queues · Slipway")
    expect(page.get_by_label("Namespace")).to_have_value(namespace.name)


# With no source, it waits or fails, depending on the builder's settings, and never gets a pod.
BUILD = resource("resources.yatai.ai/v1alpha1", "BentoRequest", "iris", {"bentoTag": "iris:v1"})
HEAD = {"template": {"spec": {"containers": [{"name": "ray", "image": "busybox"}]}}}
CLUSTER = {"headGroupSpec": {"rayStartParams": {}, **HEAD}}
SERVE = {
    "serveConfigV2": "applications: [{name: a, import_path: 'a:app'}]",
    "rayClusterConfig": CLUSTER,
}


@pytest.mark.parametrize(
    ("section", "manifest", "phase"),
    [
        ("Builds", BUILD, "Running|Failed"),
        ("Ray services", resource("ray.io/v1", "RayService", "greeter", SERVE), "Starting"),
        ("Ray clusters", resource("ray.io/v1", "RayCluster", "bare", CLUSTER), "Starting"),
    ],
    ids=["build", "ray", "ray-cluster"],
)
def test_other_kinds_have_pages_of_their_own(
    namespace: Namespace, tab: Tab, section: str, manifest: dict[str, Any], phase: str
) -> None:
    name = manifest["metadata"]["name"]
    report(namespace, "training", "training")
    namespace.apply(manifest)
    page = tab.sign_in(f"jobs?namespace={namespace.name}")
    expect(tab.row("training")).to_be_visible()
    tab.link(section).click()
    expect(page.locator("td .row-link")).to_have_text([name])
    expect(tab.row(name)).to_contain_text(re.compile(phase))
    tab.screenshot(section.lower().replace(" ", "-"))
    tab.link(name).click()
    expect(tab.region("Events")).to_contain_text("created")
    expect(tab.link(section)).to_have_attribute("aria-current", "page")
    if phase == "Starting":
        expect(page.locator(".span.faint").last).to_have_text("Starting")
