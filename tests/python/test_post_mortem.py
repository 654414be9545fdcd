import os
import subprocess

import pytest
import yaml
from cluster import OUT_OF_MEMORY, Namespace, shell_job
from playwright.sync_api import expect
from tab import Tab

import slipway

CAUSE = "Replica worker-1 ran out of memory"


def test_a_job_that_left_nothing_behind_is_explained_everywhere(
    namespace: Namespace, tab: Tab
) -> None:
    client = namespace.client
    manifest = shell_job(
        "hungry", OUT_OF_MEMORY, workers=3, clean_pod_policy="All", ttl_seconds_after_finished=0
    )
    job = client.submit(manifest)
    with pytest.raises(slipway.JobFailed, match=CAUSE):
        client.wait(job, timeout=300)
    next(event for _, event in client.watch(cursor=0) if event.type.endswith(".deleted"))
    namespace.kubectl("wait", "--for=delete", "pods", "--all", "--timeout=180s")
    assert namespace.kubectl("get", "pytorchjobs.kubeflow.org,pods", "-o", "name") == ""

    describe = [os.environ["SLIPWAY"], "describe", "-n", namespace.name, "hungry"]
    assert CAUSE in subprocess.check_output(describe, text=True)

    cause = client.get("hungry").cause
    assert cause and cause.attempt
    assert (cause.category, cause.attempt.index, cause.attempt.exit_code) == ("Memory", 1, 137)
    (log,) = client.logs("hungry", "worker-1")
    assert log.text.startswith("rank 2 starts\nallocating the batch\n") and not log.live
    assert len({attempt.pod for attempt in client.attempts(job)}) == 4
    assert [event.type.rpartition(".")[2] for event in client.events(job)][-2:] == [
        "failed",
        "deleted",
    ]

    page = tab.sign_in(f"?namespace={namespace.name}")
    expect(tab.region("Latest failures")).to_contain_text(CAUSE)
    expect(tab.region("Outcomes").get_by_role("img", name="Failed 1")).to_have_count(1)
    expect(tab.region("Nodes where jobs failed first")).to_contain_text("1 job")
    tab.screenshot("overview")
    tab.link("hungry").click()
    expect(tab.region("Likely cause")).to_contain_text(CAUSE)
    expect(tab.region("Likely cause")).to_contain_text("allocating the batch")
    expect(page.get_by_text("gone from Kubernetes")).to_be_visible()
    lanes = ["Phase", "master-0", "worker-0", "worker-1first", "worker-2"]
    expect(page.locator(".lane-name")).to_have_text(lanes)
    expect(page.get_by_role("row").nth(1)).to_contain_text("OOMKilled")
    tab.screenshot("post-mortem")

    tab.link("Open the log of worker-1").click()
    expect(tab.region("hungry-worker-1")).to_contain_text("allocating the batch")
    tab.screenshot("logs")
    tab.link("Manifest").click()
    with page.expect_download() as download:
        tab.region("As submitted").get_by_role("button", name="Download").click()
    assert yaml.safe_load(download.value.path().read_text()) == client.api.get_job_manifest(job.uid)
    tab.screenshot("manifest")
