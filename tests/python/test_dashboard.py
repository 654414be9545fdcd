import asyncio
import json
import os
import re
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timezone
from typing import Any
from urllib.parse import quote

import httpx
import nats
import pytest
import yaml
from cluster import UNTIL_STOPPED, Namespace, kubectl, shell_job
from playwright.sync_api import Error, expect
from tab import Tab

import slipway

MARKUP = '"><img src=x onerror=alert(1)><script>alert(2)</script><u>text</u>'


def report(
    namespace: Namespace, name: str, text: str = "", kind: str = "kubeflow.org/v1/PyTorchJob"
) -> str:
    """Puts a failed job straight into history, where Kubernetes would refuse its name."""
    uid, now = str(uuid.uuid4()), datetime.now(timezone.utc).isoformat()
    where = {"cluster": "default", "namespace": namespace.name, "namespaceUid": ""}
    api_version, kind = kind.rsplit("/", 1)
    what = {"name": name, "uid": uid, "apiVersion": api_version, "kind": kind}
    words = {"reason": text, "message": text}
    attempt = {"role": text, "index": 0, "number": 1, "pod": text, "node": text, **words}
    steps = enumerate([("created", "Pending"), ("failed", "Failed")], start=1)
    body = {
        **dict.fromkeys(["createdAt", "startedAt", "finishedAt", "deletedAt"], now),
        **words,
        "object": {**where, **what},
        "version": 1,
        "phase": "Failed",
        "labels": {text: text},
        "details": {text: text},
        "queue": text,
        "resources": {},
        "pods": {"desired": 1, "active": 0, "succeeded": 0, "failed": 1},
        "retries": 0,
        "transitions": [{"number": n, "event": e, "phase": p, "time": now} for n, (e, p) in steps],
        "attempts": [{**attempt, "outcome": "Failed", "finishedAt": now}],
    }

    async def publish() -> None:
        async with await nats.connect(os.environ["SLIPWAY_NATS_URL"]) as connection:
            subject = f"slipway.internal.report.{uid}"
            await connection.jetstream().publish(subject, json.dumps(body).encode(), timeout=60)

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, publish()).result()
    return uid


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
    tab.confirm("Delete")
    expect(tab.page.get_by_role("dialog").get_by_role("alert")).to_contain_text("cannot delete")
    tab.screenshot("refused-change")
    tab.page.keyboard.press("Escape")
    tab.link("Logs").click()
    expect(tab.page.get_by_role("alert")).to_contain_text("pods/log")

    with httpx.Client(base_url=tab.url, trust_env=False, timeout=60) as http:
        http.headers["Authorization"] = f"Bearer {os.environ['SLIPWAY_TOKEN']}"
        resume = f"/api/v1/jobs/{job.uid}/resume"
        assert http.post(resume, headers={"Sec-Fetch-Site": "same-site"}).status_code == 403
        assert http.post(resume, headers={"Sec-Fetch-Site": "same-origin"}).status_code == 204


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


def test_a_job_appears_live_and_is_suspended_resumed_deleted_and_run_again(
    namespace: Namespace, tab: Tab
) -> None:
    page = tab.page
    # Without the timed refresh, only the stream can update it.
    page.add_init_script(
        "{ const real = setTimeout; window.setTimeout = (f, ms) => ms === 5000 ? 0 : real(f, ms) }"
    )
    tab.sign_in(f"jobs?namespace={namespace.name}")
    expect(page.get_by_text(f"No jobs in {namespace.name}")).to_be_visible()
    expect(page.locator(".connection")).to_contain_text("Live")
    tab.screenshot("empty")
    page.get_by_label("Labels").press_sequentially("half typ")

    job = namespace.client.submit(shell_job("steady", f"echo working; {UNTIL_STOPPED}"))
    expect(tab.row("steady")).to_contain_text("Running")
    expect(page.get_by_label("Labels")).to_be_focused()
    expect(page.get_by_label("Labels")).to_have_value("half typ")
    page.get_by_label("Labels").clear()
    tab.link("steady").click()
    tab.link("Logs").click()
    expect(tab.region("steady-master-0")).to_contain_text("working")
    tab.link("Summary").click()

    phase = page.locator(".title .badge")
    tab.confirm("Suspend")
    expect(phase).to_have_text("Suspended")
    page.get_by_role("button", name="Resume").click()
    expect(phase).to_have_text("Running")
    tab.screenshot("running")
    tab.confirm("Delete")
    expect(phase).to_have_text("Deleted")
    tab.confirm("Run again")
    expect(phase).to_have_text("Running")
    again = namespace.client.get("steady")
    assert again.uid != job.uid and again.uid in page.url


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
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("() => document.documentElement.scrollWidth") == 390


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


def test_errors_say_what_is_wrong_and_an_outage_passes(namespace: Namespace, tab: Tab) -> None:
    report(namespace, "kept", "kept")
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


def test_a_queue_shows_its_budget_and_when_a_job_should_start(
    namespace: Namespace, tab: Tab, request: pytest.FixtureRequest
) -> None:
    budget = {"resource": "cpu", "hours": 40, "period": "week"}
    spec = {"namespaces": [namespace.name], "quota": {"cpu": "50m"}, "budgets": [budget]}
    namespace.apply(resource("slipway.dev/v1alpha1", "Queue", namespace.name, spec))
    request.addfinalizer(lambda: kubectl("delete", "queues.slipway.dev", namespace.name))
    page = tab.sign_in(f"queues?namespace={namespace.name}")
    queue = tab.region(namespace.name)
    expect(queue).to_contain_text("0 of 0.05")

    client = namespace.client
    first = client.submit(shell_job("first", UNTIL_STOPPED, active_deadline_seconds=3000))
    client.wait(first, "Running", timeout=180)
    client.submit(shell_job("second", UNTIL_STOPPED))
    expect(queue).to_contain_text("1 admitted · 1 waiting")
    expect(queue).to_contain_text(re.compile(r"CPU budget.* of 40 hours"))
    expect(tab.row("second")).to_contain_text(re.compile(r"in (4\d|50)m"))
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


def resource(api_version: str, kind: str, name: str, spec: dict[str, Any]) -> dict[str, Any]:
    return {"apiVersion": api_version, "kind": kind, "metadata": {"name": name}, "spec": spec}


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
