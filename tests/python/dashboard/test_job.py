"""A job's page: its replicas, its trouble, its progress and its time."""

import copy
import re
import uuid
from typing import Any

import pytest
from cluster import UNTIL_STOPPED, Namespace, shell_job
from history import ago, report, steps
from playwright.sync_api import Route, expect
from tab import Tab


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
    expect(page.get_by_role("row").filter(has_text="Stopped")).to_contain_text("Suspended")
    tab.screenshot("running")
    tab.confirm("Delete")
    expect(phase).to_have_text("Deleted")
    tab.confirm("Run again")
    expect(phase).to_have_text("Running")
    again = namespace.client.get("steady")
    assert again.uid != job.uid and again.uid in page.url


def test_a_stuck_replica_of_a_running_job_is_named_with_what_to_do(
    namespace: Namespace, tab: Tab
) -> None:
    manifest = shell_job("limping", UNTIL_STOPPED).model_dump(by_alias=True, exclude_none=True)
    roles = manifest["spec"]["pytorchReplicaSpecs"]
    roles["Worker"] = copy.deepcopy(roles["Master"])
    roles["Worker"]["template"]["spec"]["nodeSelector"] = {"rack": "none"}
    namespace.apply(manifest)
    tab.poll_often()
    page = tab.sign_in(f"jobs?namespace={namespace.name}")
    tab.link("limping").click()
    rows = tab.region("Replicas").locator("tbody tr")
    expect(rows).to_contain_text(
        [re.compile("worker-0Pending.*Unschedulable"), "master-0Runningnode"]
    )
    expect(tab.region("Status")).to_contain_text("worker-0 is stuck")
    expect(tab.region("Status").locator(".advice")).not_to_be_empty()
    expect(page.locator(".span.open")).to_have_text(["#1 Running", "#1 Unschedulable"])
    tab.screenshot("stuck")
    expect(tab.region("Events")).to_contain_text(re.compile("waiting.*limping-worker-0"))


@pytest.mark.slow
def test_a_failed_job_says_that_its_pods_still_run(namespace: Namespace, tab: Tab) -> None:
    script = f'[ "$RANK" = 1 ] && exit 3; {UNTIL_STOPPED}'
    job = namespace.client.submit(shell_job("untidy", script, workers=1, clean_pod_policy="None"))
    tab.poll_often()
    tab.sign_in(f"jobs?namespace={namespace.name}")
    tab.link(job.name).click()
    expect(tab.region("Likely cause")).to_contain_text("worker-0 exited with code 3")
    expect(tab.region("Pods left")).to_contain_text("1 pod is still running")
    expect(tab.region("Replicas")).to_contain_text("master-0Running")
    tab.screenshot("pods-left")


def test_a_job_links_to_the_work_that_it_waits_for(namespace: Namespace, tab: Tab) -> None:
    first = namespace.client.submit(shell_job("first", "true", suspend=True))
    second = shell_job("second", "true")
    second.metadata.annotations = {"slipway.dev/after": "first"}
    namespace.client.submit(second)
    tab.sign_in(f"jobs?namespace={namespace.name}")
    tab.link("second").click()
    tab.region("Status").get_by_role("link", name="PyTorchJob first").click()
    expect(tab.page).to_have_url(re.compile(first.uid))


def test_a_recovered_job_shows_its_progress_and_where_its_time_went(
    namespace: Namespace, tab: Tab
) -> None:
    life = steps(
        (70, "created", "Pending"),
        (50, "running", "Running"),
        (30, "restarting", "Restarting"),
        (25, "running", "Running"),
    )
    attempt = {"role": "Worker", "index": 0, "number": 1, "pod": "long-worker-0", "node": "gpu-7"}
    attempt |= {
        "outcome": "Failed",
        "reason": "OOMKilled",
        "startedAt": ago(50),
        "finishedAt": ago(30),
    }
    failure = {"category": "Memory", "replica": "worker-0", "node": "gpu-7"}
    fields: dict[str, Any] = {
        "createdAt": ago(70),
        "startedAt": ago(60),
        "finishedAt": None,
        "deletedAt": None,
    }
    fields |= {"phase": "Running", "transitions": life, "attempts": [attempt]}
    fields |= {
        "failures": [{"transition": 3, "failure": failure}],
        "resources": {"nvidia.com/gpu": "12"},
    }
    uid = str(uuid.uuid4())
    for version, loss in enumerate(["2.5", "NaN", "1e-4"], start=1):
        progress = {"time": ago(20 - version), "percent": 20 * version, "remainingSeconds": 600}
        progress["metrics"] = {"loss": loss, "stage": "warm-up"}
        report(namespace, "long", uid=uid, version=version, progress=progress, **fields)

    page = tab.sign_in(f"jobs/{uid}")
    expect(tab.region("Progress")).to_contain_text("60%10m left")
    expect(tab.region("Progress")).to_contain_text("stagewarm-up")
    chart = page.get_by_role("img", name="loss: from 2.5 to 1e-4")
    chart.hover(position={"x": 2, "y": 20})
    expect(chart.locator(".tip b")).to_have_text("2.5")
    expect(tab.region("Recovered")).to_contain_text("worker-0 ran out of memory")
    expect(tab.region("Likely cause")).to_have_count(0)
    phases = ["Pending", "Starting", "Running", "Restarting", "Running"]
    expect(page.locator(".span.faint")).to_have_text(phases)
    expect(tab.region("Where the time went")).to_contain_text(
        re.compile("Starting10m.*Lost to restarts5m")
    )
    tab.screenshot("progress")

    starting = {"phase": "Starting", "transitions": life[:1], "attempts": [], "failures": []}
    report(namespace, "late", **fields | starting)
    tab.go(f"?namespace={namespace.name}")
    expect(page.get_by_role("link", name="Queued 0 1 starting")).to_be_visible()
    expect(page.get_by_role("link", name="Running 1 12 GPU")).to_be_visible()


def test_the_overview_ranks_lost_gpu_hours(tab: Tab) -> None:
    causes = [{"name": "Hardware", "gpuHours": 30}, {"name": "Starting", "gpuHours": 2.5}]
    lost = {"byCause": causes, "byNode": [{"name": "gpu-7", "gpuHours": 24}]}

    # The sandbox has no GPU to lose. History's own tests check these figures.
    def with_losses(route: Route) -> None:
        route.fulfill(json=route.fetch().json() | {"lost": lost})

    tab.page.route("**/api/v1/stats*", with_losses)
    tab.sign_in("")
    card = tab.region("GPU-hours lost")
    expect(card).to_contain_text("32.5 in all")
    bars = ["Restarts: hardware faults30", "Starting2.5", "gpu-724"]
    expect(card.locator(".meter")).to_have_text(bars)
    tab.page.unroute_all(behavior="ignoreErrors")
