import base64
import io
import json
import os
import subprocess
import sys
import tarfile
import threading
from pathlib import Path

import pytest
import yaml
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


def listing(archive: bytes) -> list[tuple[str, int, str, int]]:
    with tarfile.open(fileobj=io.BytesIO(archive)) as tar:
        return [(file.name, file.mode, file.linkname, file.size) for file in tar]


def test_run_packs_what_the_command_packs_and_history_gives_it_back(
    namespace: Namespace, tmp_path: Path
) -> None:
    files = {
        ".git/HEAD": "",
        ".gitignore": "*.log\n/job/out\njob/\n**/deep/**/x\n\\#*\n[^a-m].bin  \n{a,b}\n",
        "job/.gitignore": "*.tmp\r\n!keep.log\nt*.py\nlib/gen/**\n!lib/gen/a",
        "job/.slipwayignore": "notes/\n!wanted.tmp\n!ca.pem\n!deep/.*",
        "job/train.py": "import sys; print(sys.argv[1:])",
    }
    kept = "a a.bin ca.pem deep/y keep.log lib/gen/a lib/notes lib/out wanted.tmp .env.example"
    left = "#a a.log a.tmp z.bin deep/x lib/deep/a/x lib/gen/b notes/a out/a .env v/pyvenv.cfg"
    left += " deep/.env-prod"
    files |= {f"job/{name}": "" for name in f"{kept} {left}".split()}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    script = tmp_path / "job/train.py"
    script.chmod(0o700)
    (tmp_path / "job/lib/in").symlink_to(script)
    (tmp_path / "job/up").symlink_to(tmp_path)

    client = namespace.client
    with pytest.warns(UserWarning, match=r"^(\.env|deep/\.env-prod|up) is left out"):
        tried = client.run(script, workers=2, dry_run=True)
        assert list(client.history()) == []
        job = client.run(script, ["--lr", 0.5], labels={"sweep": "lr"})
    assert tried.job["kind"] == "PyTorchJob"
    client.wait(job, timeout=180)
    assert "['--lr', '0.5']" in client.logs(job)[0].text
    assert [it.uid for it in client.history(search="RAIN")] == [job.uid]
    assert client.lineage(job).steps[0].job.details["code"].startswith("sha256:")

    printed = subprocess.check_output([os.environ["SLIPWAY"], "run", script, "--dry-run"])
    part = next(yaml.safe_load_all(printed))["binaryData"]["part"]
    packed = listing(client.code(job))
    assert packed == listing(base64.b64decode(part))
    others = {".gitignore", ".slipwayignore", "train.py", "lib/in"}
    assert {name for name, *_ in packed} == set(kept.split()) | others

    with (tmp_path / "job/weights").open("wb") as sparse:
        sparse.truncate(100 << 30)
    with pytest.raises(slipway.SnapshotError, match=r"102400\.0 MiB  weights"):
        client.run(script)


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
