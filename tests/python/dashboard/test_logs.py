"""A job's logs, live and kept."""

import re

from cluster import UNTIL_STOPPED, Namespace, resource, shell_job
from history import keep_log, report
from own_server import OwnServer
from playwright.sync_api import expect
from tab import Tab

# It fails once, and then prints more than a tail holds, and goes on printing.
SCRIPT = """
[ -e /state/tried ] || { touch /state/tried; echo "first try"; exit 1; }
echo "second try"; seq 1500
trap 'exit 0' TERM
while sleep 0.2; do echo "tick $((n += 1))"; done
"""


def test_the_live_log_opens_and_holds_still_while_it_is_read(
    namespace: Namespace, tab: Tab
) -> None:
    manifest = shell_job("chatty", SCRIPT).model_dump(by_alias=True, exclude_none=True)
    manifest["metadata"]["annotations"] = {"slipway.dev/restart-scope": "replica"}
    master = manifest["spec"]["pytorchReplicaSpecs"]["Master"]
    master["restartPolicy"] = "OnFailure"
    pod = master["template"]["spec"]
    pod["volumes"] = [{"name": "state", "emptyDir": {}}]
    pod["containers"][0]["volumeMounts"] = [{"name": "state", "mountPath": "/state"}]
    fetch = {"name": "fetch", "image": "busybox", "command": ["echo", "fetched the data"]}
    pod["initContainers"] = [{**fetch, "imagePullPolicy": "IfNotPresent"}]
    namespace.apply(manifest)
    tab.poll_often()
    page = tab.sign_in(f"jobs?namespace={namespace.name}")
    tab.link("chatty").click()
    tab.link("Logs").click()
    log = page.locator(".log")
    expect(log).to_contain_text(re.compile(r"^second try.*Lines may be missing here.*tick", re.S))
    expect(log.locator(".line").last).to_be_in_viewport()
    tab.screenshot("live-log")

    log.evaluate("(log) => log.scrollTo(0, 4000)")
    expect(page.get_by_text("Paused while you read")).to_be_visible()
    held = log.text_content() or ""
    for _ in range(2):
        page.wait_for_event("response", lambda response: "/logs" in response.url)
    assert (log.text_content(), log.evaluate("(log) => log.scrollTop")) == (held, 4000)
    page.get_by_role("button", name="Follow").click()
    expect(log).not_to_have_text(held)
    expect(log.locator(".line").last).to_be_in_viewport()

    tab.link("fetch (init)").click()
    expect(log).to_have_text("fetched the data")
    tab.link("1").click()
    expect(log).to_have_text("first try")


def test_every_replica_of_a_wide_job_is_listed(namespace: Namespace, tab: Tab) -> None:
    manifest = shell_job("wide", "true", workers=12).model_dump(by_alias=True, exclude_none=True)
    for role in manifest["spec"]["pytorchReplicaSpecs"].values():
        role["template"]["spec"]["nodeSelector"] = {"rack": "none"}
    namespace.apply(manifest)
    tab.poll_often()
    page = tab.sign_in(f"jobs?namespace={namespace.name}")
    tab.link("wide").click()
    expect(tab.region("Replicas")).to_contain_text("12 of 13")
    tab.link("Show all").click()
    expect(tab.region("Replicas").locator("tbody tr")).to_have_count(13)
    tab.link("Logs").click()
    expect(page.get_by_role("navigation", name="Logs").get_by_role("link")).to_have_count(13)
    page.get_by_role("link", name="worker-11").click()
    expect(tab.region("wide-worker-11")).to_contain_text("has no log yet")


def test_a_ray_cluster_has_live_logs(namespace: Namespace, tab: Tab) -> None:
    hello = {
        "name": "hello",
        "image": "busybox",
        "command": ["sh", "-c", f"echo hello; {UNTIL_STOPPED}"],
    }
    pod = {"initContainers": [hello], "containers": [{"name": "ray", "image": "busybox"}]}
    head = {"rayStartParams": {}, "template": {"spec": pod}}
    namespace.apply(resource("ray.io/v1", "RayCluster", "bare", {"headGroupSpec": head}))
    tab.poll_often()
    page = tab.sign_in(f"clusters?namespace={namespace.name}")
    tab.link("bare").click()
    tab.link("Logs").click()
    expect(page.locator(".log")).to_have_text("hello")


def test_a_failed_build_has_a_short_cause_over_its_kept_log(
    namespace: Namespace, tab: Tab, server: OwnServer
) -> None:
    kind, cause = "resources.yatai.ai/v1alpha1/BentoRequest", "The build pod exited with 1 (Error)."
    uid = report(namespace, "iris", kind=kind, reason="BuildFailed", message=cause)
    keep_log(uid, "iris-builder", head="STEP 1/9\n", text="No matching distribution\n")
    tab.poll_often()
    page = tab.sign_in(f"jobs/{uid}")
    expect(tab.region("Likely cause").get_by_role("heading")).to_have_text(cause)
    expect(tab.region("Likely cause").locator("pre")).to_have_text("No matching distribution")
    tab.screenshot("failed-build")
    tab.link("Open the log of builder-0").click()
    lines = ["STEP 1/9", "Lines may be missing here", "No matching distribution"]
    expect(page.locator(".log > span")).to_have_text(lines)
    expect(tab.link("Whole log")).to_have_attribute("href", "https://logs.example/iris-builder")
    tab.screenshot("kept-log")
