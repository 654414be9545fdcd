"""Tokens and faults, against a stand-in for the server and for an identity provider."""

import base64
import itertools
import json
import pickle
import threading
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path
from typing import Any
from urllib.parse import parse_qs

import pytest
import yaml

import slipway
from slipway import _kubeconfig, _transport, models

IDENTITY = {"uid": "u", "namespace": "n", "name": "j", "apiVersion": "v", "kind": "K"}
STATE = {"cluster": "c", "reason": "", "message": "", "labels": {}, "resources": {}, **IDENTITY}
TIME = "2026-01-01T00:00:00.123456789Z"
SUBMITTED = models.Submitted.model_validate({**IDENTITY, "warnings": []})


class Stub(HTTPServer):
    """Gives its replies in order, and then empty pages. A text is a stream; a number, a problem."""

    def __init__(self) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.replies: list[object] = []
        self.paths: list[str] = []
        self.tokens: list[str] = []
        self.forms: list[dict[str, list[str]]] = []


class Handler(BaseHTTPRequestHandler):
    server: Stub

    def do_GET(self) -> None:
        self.server.paths.append(self.path)
        self.server.tokens.append(self.headers.get("Authorization", "").removeprefix("Bearer "))
        reply = self.server.replies.pop(0) if self.server.replies else {"items": []}
        status = reply if isinstance(reply, int) else 200
        self.send_response(status)
        is_stream = isinstance(reply, str)
        self.send_header("Content-Type", "text/event-stream" if is_stream else "application/json")
        self.end_headers()
        body = problem(status) if status != 200 else str(reply) if is_stream else json.dumps(reply)
        self.wfile.write(body.encode())

    def do_POST(self) -> None:
        form = self.rfile.read(int(self.headers["Content-Length"]))
        self.server.forms.append(parse_qs(form.decode()))
        self.do_GET()


@pytest.fixture
def stub(monkeypatch: pytest.MonkeyPatch, tmp_path: Path) -> Iterator[Stub]:
    with Stub() as stub:
        threading.Thread(target=stub.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.delenv("SLIPWAY_TOKEN", raising=False)
        monkeypatch.setenv("SLIPWAY_URL", stub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        monkeypatch.setenv("KUBECONFIG", str(tmp_path / "config"))
        monkeypatch.setattr(_kubeconfig, "IN_POD", tmp_path / "pod")
        yield stub
        stub.shutdown()


def problem(status: int) -> str:
    return json.dumps({"status": status, "title": "", "detail": "Because."})


def job(phase: str) -> dict[str, object]:
    pods = dict.fromkeys(["desired", "active", "succeeded", "failed"], 0)
    return {**STATE, "phase": phase, "details": {}, "pods": pods, "retries": 0, "createdAt": TIME}


def event(sequence: int, phase: str = "Running") -> dict[str, object]:
    texts = dict.fromkeys(["specversion", "id", "source", "type", "subject", "datacontenttype"], "")
    return {**texts, "time": TIME, "data": {**STATE, "phase": phase, "sequence": sequence}}


def kubeconfig(user: dict[str, Any]) -> dict[str, Any]:
    contexts = [{"name": "c", "context": {"user": "u", "namespace": "team"}}]
    return {"current-context": "c", "contexts": contexts, "users": [{"name": "u", "user": user}]}


def client_of(directory: Path, user: dict[str, Any]) -> slipway.Client:
    (directory / "config").write_text(yaml.safe_dump(kubeconfig(user)))
    return slipway.Client()


def jwt(lifetime: float) -> str:
    claims = json.dumps({"exp": time.time() + lifetime, "sub": "???>>>"}).encode()
    return f"e30.{base64.urlsafe_b64encode(claims).decode().rstrip('=')}.x"


CLEAN = yaml.safe_dump(kubeconfig({"token": "fixed"}))


@pytest.mark.parametrize(
    "text",
    [
        CLEAN.encode(),
        f"# Mine\n---\n{CLEAN}".replace("\n", "\r\n").encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        json.dumps(yaml.safe_load(CLEAN), indent="\t").encode(),
    ],
)
def test_a_kubeconfig_is_read_however_it_was_saved(stub: Stub, tmp_path: Path, text: bytes) -> None:
    (tmp_path / "config").write_bytes(text)
    list(slipway.Client().history())
    assert stub.tokens == ["fixed"] and "namespace=team" in stub.paths[0]


def test_several_kubeconfigs_merge_and_paths_start_beside_theirs(
    stub: Stub, tmp_path: Path, monkeypatch: pytest.MonkeyPatch
) -> None:
    (tmp_path / "first").write_text("users: [{name: u, user: {tokenFile: token}}]")
    (tmp_path / "second").write_text(CLEAN)
    (tmp_path / "token").write_text("filed\n")
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/absent:{tmp_path}/first:{tmp_path}/second")
    list(slipway.Client().history())
    assert stub.tokens == ["filed"]


def test_a_pod_uses_its_service_account_and_sees_the_token_replaced(
    stub: Stub, tmp_path: Path
) -> None:
    (tmp_path / "pod").mkdir()
    (tmp_path / "pod/namespace").write_text("home")
    client, stub.replies = None, [{"items": []}, 401]
    for token in ["old", "new"]:
        (tmp_path / "pod/token").write_text(token)
        client = client or slipway.Client()
        list(client.history())
    assert stub.tokens == ["old", "old", "new"] and "namespace=home" in stub.paths[0]


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("users:\n- user: {token: secret\n", "line 3"),
        ("- a", "is not a kubeconfig"),
        ("current-context: gone", "no context 'gone'"),
        ("current-context: c\ncontexts: [c]", "needs a name"),
        (json.dumps(kubeconfig({"client-certificate": "a"})), "kubectl create token"),
        (json.dumps(kubeconfig({"token": "secret\né"})), "characters that no token has"),
        (json.dumps(kubeconfig({"exec": {"apiVersion": "", "command": "false"}})), "exited with 1"),
        (json.dumps(kubeconfig({"exec": {"apiVersion": "", "command": "./x"}})), "not installed"),
    ],
)
def test_bad_credentials_are_explained_and_never_shown(
    stub: Stub, tmp_path: Path, text: str, complaint: str
) -> None:
    (tmp_path / "config").write_text(text)
    stub.replies = [401]
    with pytest.raises(slipway.CredentialsError, match=complaint) as error:
        list(slipway.Client().history())
    assert "secret" not in str(error.value)


def test_a_plugin_is_asked_again_during_a_wait_only_once_its_token_expires(
    stub: Stub, tmp_path: Path
) -> None:
    for number, year in [(1, 2000), (2, 2999)]:
        status = {"token": f"t{number}", "expirationTimestamp": f"{year}-01-01T00:00:00Z"}
        (tmp_path / f"t{number}").write_text(json.dumps({"status": status}))
    script, variables = 'cd "$HERE"; cat t1 && mv t2 t1', [{"name": "HERE", "value": str(tmp_path)}]
    (tmp_path / "t3").write_text("not to be read")
    plugin = {"apiVersion": "v1", "command": "sh", "args": ["-c", f"{script} && cp t3 t2"]}
    stub.replies = [job("Running"), job("Running"), job("Succeeded")]
    client_of(tmp_path, {"exec": {**plugin, "env": variables}}).wait(SUBMITTED)
    assert stub.tokens == ["t1", "t2", "t2"]


def test_oidc_renews_an_expired_token_and_keeps_it_for_kubectl(stub: Stub, tmp_path: Path) -> None:
    config = {"idp-issuer-url": stub.url, "client-id": "id", "refresh-token": "r1"}
    provider = {"name": "oidc", "config": {**config, "id-token": jwt(-1)}}
    short, long, discovery = jwt(1), jwt(3600), {"token_endpoint": f"{stub.url}/token"}
    stub.replies = [discovery, {"id_token": short, "refresh_token": "r2"}, job("Running")]
    stub.replies += [503, discovery, {"id_token": long}, job("Running"), job("Succeeded")]
    client_of(tmp_path, {"auth-provider": provider}).wait(SUBMITTED)
    assert [token for token in stub.tokens if token] == [short, long, long]
    assert [form["refresh_token"] for form in stub.forms] == [["r1"], ["r2"]]
    provider["config"] = {**config, "id-token": long, "refresh-token": "r2"}
    saved = yaml.safe_load((tmp_path / "config").read_text())
    assert saved == kubeconfig({"auth-provider": provider})


def test_a_wait_outlasts_outages_and_unknown_phases_but_not_a_refusal(stub: Stub) -> None:
    client = slipway.Client(token="t")
    stub.replies = [404, 503, {**job("Hibernating"), "newField": 1}, job("Failed")]
    with pytest.raises(slipway.JobFailed, match="K n/j ended as Failed") as failure:
        client.wait(SUBMITTED)
    assert pickle.loads(pickle.dumps(failure.value)).job == failure.value.job
    stub.replies = [job("Queued")]
    with pytest.raises(TimeoutError, match="still Queued"):
        client.wait(SUBMITTED, timeout=0)
    stub.replies = [401, 401]
    with pytest.raises(slipway.Refused, match="Because"):
        client.wait(SUBMITTED)


def test_a_stream_resumes_after_its_last_whole_event(stub: Stub) -> None:
    one, two = (f"id: {4 + n}\ndata: {json.dumps(event(n))}\n\n" for n in (1, 2))
    expired, denied = (f"event: error\ndata: {problem(status)}\n\n" for status in (401, 403))
    stub.replies = ["id: 4\n\n:\n\n", 503, one + two[:20], two + expired, denied]
    events = slipway.Client(token="t").watch(all_namespaces=True)
    assert [(cursor, it.data.sequence) for cursor, it in itertools.islice(events, 2)] == [
        (5, 1),
        (6, 2),
    ]
    with pytest.raises(slipway.Refused):
        next(events)
    assert [path.partition("=")[2] for path in stub.paths] == ["", "4", "4", "5", "6"]


def test_frames_do_not_depend_on_how_the_bytes_are_cut() -> None:
    stream = "id: 1\r\ndata: é\u2028\r\n\r\n:\n\nid: 2\n\n".encode()
    for size in range(1, len(stream)):
        chunks = [stream[at : at + size] for at in range(0, len(stream), size)]
        assert list(_transport._frames(chunks)) == [(1, "é\u2028"), (2, "")]


def test_history_follows_pages(stub: Stub) -> None:
    stub.replies = [{"items": [job("Failed")], "nextPageToken": "p"}, {"items": [job("Queued")]}]
    assert [it.phase for it in slipway.Client(token="t").history()] == ["Failed", "Queued"]
    assert stub.paths[1].endswith("pageToken=p")
