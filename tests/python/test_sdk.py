import json
import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from cluster import UNTIL_STOPPED, Namespace, shell_job

import slipway

ROOT = Path(__file__).parents[2]


def write_kubeconfig(path: Path, namespace: Namespace, user: object) -> Path:
    context = {"name": "c", "context": {"user": "u", "namespace": namespace.name}}
    users = [{"name": "u", "user": user}]
    path.write_text(json.dumps({"current-context": "c", "contexts": [context], "users": users}))
    return path


def test_a_wheel_in_a_clean_environment_follows_a_pytorch_job(
    namespace: Namespace, tmp_path: Path
) -> None:
    pip, python = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "clean/bin/python"
    subprocess.check_call([*pip, "wheel", "--no-deps", "-w", tmp_path, ROOT / "sdk/python"])
    subprocess.check_call([sys.executable, "-m", "venv", "--without-pip", tmp_path / "clean"])
    subprocess.check_call([*pip, "--python", python, "install", *tmp_path.glob("*.whl")])
    assert list(tmp_path.glob("clean/lib/*/site-packages/slipway/py.typed"))

    user = {"token": os.environ["SLIPWAY_TOKEN"]}
    kubeconfig = write_kubeconfig(tmp_path / "config", namespace, user)
    variables = {"SLIPWAY_URL": os.environ["SLIPWAY_URL"], "KUBECONFIG": str(kubeconfig)}
    example = [str(python), "-I", "-W", "error", str(ROOT / "examples/submit.py")]
    lines = subprocess.check_output(example, env=variables, text=True, timeout=420).splitlines()
    steps = [line.split()[1] for line in lines if "dev.slipway.job." in line]
    assert (steps[0], steps[-1]) == ("dev.slipway.job.created", "dev.slipway.job.succeeded")
    assert "rank 0 of 2 has the sum 3" in lines
    assert lines[-1].startswith("all-reduce-") and lines[-1].endswith(" Succeeded")


def test_a_wait_goes_on_with_a_plugin_s_next_token_when_one_is_withdrawn(
    namespace: Namespace, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    job = namespace.client.submit(shell_job("long", UNTIL_STOPPED))
    first = namespace.token("get")
    account = namespace.kubectl("get", "roles", "-o", "jsonpath={.items[0].metadata.name}")
    credential, asked = tmp_path / "credential", tmp_path / "asked"
    credential.write_text(json.dumps({"status": {"token": first}}))
    os.mkfifo(asked)
    # From the second time on, it tells the test that it has been asked.
    script = f"cat {credential}; if [ -e {credential}.next ]; then echo >{asked}; fi"
    plugin = {"apiVersion": "v1", "command": "sh", "args": ["-c", script]}
    kubeconfig = write_kubeconfig(tmp_path / "config", namespace, {"exec": plugin})
    monkeypatch.delenv("SLIPWAY_TOKEN")
    client = slipway.Client(kubeconfig=kubeconfig)
    client.wait(job, "Running", timeout=180)

    def suspend_once_renewed() -> None:
        asked.read_text()
        namespace.client.api.suspend_job(job.uid)

    credential.write_text(json.dumps({"status": {"token": namespace.token("get")}}))
    Path(f"{credential}.next").touch()
    namespace.kubectl("delete", "serviceaccount", account)
    threading.Thread(target=suspend_once_renewed, daemon=True).start()
    assert client.wait(job, "Suspended", timeout=180).phase == "Suspended"


def test_mistakes_are_named(namespace: Namespace) -> None:
    client = namespace.client
    manifest = shell_job("typo", "true", backof_limit=1)
    with pytest.raises(slipway.Refused, match=r"spec\.runPolicy\.backof_limit"):
        client.submit(manifest)
    with pytest.raises(slipway.Refused, match="no job 'typo'"):
        client.get("typo")
    client.submit(shell_job("tried", "true").model_dump(exclude_none=True), dry_run=True)
    assert list(client.history()) == []
    reader = slipway.Client(token=namespace.token("list"), namespace=namespace.name)
    with pytest.raises(slipway.Refused, match="cannot create") as refusal:
        reader.submit(shell_job("denied", "true"))
    assert refusal.value.status == 403


def test_the_example_consumer_prints_a_job_s_events_in_order(namespace: Namespace) -> None:
    options = ["--namespace", namespace.name, "--name", namespace.name]
    example = [sys.executable, str(ROOT / "examples/consumer.py"), *options]
    with subprocess.Popen(["timeout", "180", *example], stdout=subprocess.PIPE, text=True) as run:
        job = namespace.client.submit(shell_job("told", "true"))
        events = list(namespace.client.events(job, follow=True))
        assert run.stdout
        printed = [run.stdout.readline().split()[:3] for _ in events]
        run.terminate()
    assert events[-1].type == "dev.slipway.job.succeeded"
    assert printed == [[it.subject, str(it.data.sequence), it.type] for it in events]
