"""Builds and services, and the way back from them to a job's code."""

import base64
import gzip
import hashlib
import uuid
from typing import Any

import pytest
from cluster import Namespace, resource
from history import ago, publish, report, steps
from playwright.sync_api import expect
from tab import Tab

BUILD = "resources.yatai.ai/v1alpha1/BentoRequest"


def test_a_digest_leads_back_to_the_code(namespace: Namespace, tab: Tab) -> None:
    code = gzip.compress(b"print('training')")
    done: dict[str, Any] = {"phase": "Succeeded", "createdAt": ago(9), "startedAt": ago(9)}
    done["transitions"] = steps((9, "created", "Pending"), (1, "succeeded", "Succeeded"))
    details = {"code": f"sha256:{hashlib.sha256(code).hexdigest()}"}
    job = report(namespace, "train", details=details, **done)
    part = {"cluster": "default", "uid": job, "index": 0, "count": 1}
    publish(f"code.{job}.0", {**part, "data": base64.b64encode(code).decode()})
    after = {"apiVersion": "kubeflow.org/v1", "kind": "PyTorchJob", "name": "train", "uid": job}
    digests = [f"sha256:{uuid.uuid4().hex * 2}" for _ in range(2)]
    runs = [
        {"phase": "Succeeded", "reason": "FastPath", "finishedAt": ago(3 - at), "after": after}
        | {"bentoTag": f"iris:v{at}", "image": f"registry.example/iris:v{at}@{digest}"}
        for at, digest in enumerate(digests)
    ]
    build = report(namespace, "iris", kind=BUILD, runs=runs, after=after, **done)
    image = {"image": runs[0]["image"]}
    of_build = {
        "apiVersion": BUILD.rpartition("/")[0],
        "kind": "BentoRequest",
        "name": "iris",
        "uid": build,
    }
    service = report(namespace, "serve", kind="ray.io/v1/RayService", details=image, after=of_build)

    page = tab.sign_in(f"jobs/{service}?tab=lineage&namespace={namespace.name}")
    names = page.locator(".step .row-link")
    expect(names).to_have_text(["serve", "iris", "train"])
    expect(page.locator(".relation")).to_have_text(["runs the image of", "came after"])
    tab.screenshot("lineage")
    tab.link("iris").click()
    expect(tab.region("Runs").locator("tbody tr")).to_contain_text(
        [it[:19] for it in digests[::-1]]
    )
    tab.screenshot("runs")

    page.keyboard.type("/")
    page.get_by_label("Search").fill(digests[0])
    page.keyboard.press("Enter")
    expect(names).to_have_text(["iris", "train"])
    expect(page.locator(".step").first).to_contain_text("iris:v0")
    with page.expect_download() as download:
        page.get_by_role("button", name="Download the code of train").click()
    assert download.value.path().read_bytes() == code


@pytest.mark.slow
def test_a_ray_service_that_times_out_keeps_its_last_fault(namespace: Namespace, tab: Tab) -> None:
    pod = {"nodeSelector": {"rack": "none"}, "containers": [{"name": "ray", "image": "busybox"}]}
    spec = {
        "serveConfigV2": "applications: [{name: a, import_path: 'a:app'}]",
        "rayClusterConfig": {"headGroupSpec": {"rayStartParams": {}, "template": {"spec": pod}}},
    }
    service = resource("ray.io/v1", "RayService", "homeless", spec)
    service["metadata"]["annotations"] = {"ray.io/initializing-timeout": "8s"}
    namespace.apply(service)
    tab.sign_in(f"services?namespace={namespace.name}")
    tab.link("homeless").click()
    expect(tab.region("Likely cause")).to_contain_text("head")
    tab.screenshot("ray-timeout")
