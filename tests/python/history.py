"""Puts work straight into history, for what Kubernetes would refuse or take hours to make."""

import asyncio
import base64
import json
import os
import uuid
import zlib
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime, timedelta, timezone
from typing import Any

import nats
from cluster import Namespace

STARTED = datetime.now(timezone.utc)


def ago(minutes: float) -> str:
    """Before the tests started, so that equal arguments give equal times."""
    return (STARTED - timedelta(minutes=minutes)).isoformat()


def steps(*each: tuple[float, str, str]) -> list[dict[str, Any]]:
    """Transitions, each from how many minutes ago, its event and its phase."""
    return [
        {"number": number, "event": event, "phase": phase, "time": ago(minutes)}
        for number, (minutes, event, phase) in enumerate(each, start=1)
    ]


def publish(subject: str, body: dict[str, Any]) -> None:
    async def send() -> None:
        async with await nats.connect(os.environ["SLIPWAY_NATS_URL"]) as connection:
            payload = json.dumps(body).encode()
            await connection.jetstream().publish(f"slipway.internal.{subject}", payload, timeout=60)

    # Playwright has this thread's event loop.
    with ThreadPoolExecutor() as pool:
        pool.submit(asyncio.run, send()).result()


def report(
    namespace: Namespace,
    name: str,
    text: str = "",
    kind: str = "kubeflow.org/v1/PyTorchJob",
    uid: str | None = None,
    version: int = 1,
    **fields: Any,  # noqa: ANN401
) -> str:
    """A job that has just failed, with `text` wherever a user's may be. `fields` change that."""
    uid, now = uid or str(uuid.uuid4()), datetime.now(timezone.utc).isoformat()
    where = {"cluster": "default", "namespace": namespace.name, "namespaceUid": namespace.uid}
    api_version, kind = kind.rsplit("/", 1)
    what = {"name": name, "uid": uid, "apiVersion": api_version, "kind": kind}
    words = {"reason": text, "message": text}
    attempt = {"role": text, "index": 0, "number": 1, "pod": text, "node": text, **words}
    life = enumerate([("created", "Pending"), ("failed", "Failed")], start=1)
    body = {
        **dict.fromkeys(["createdAt", "startedAt", "finishedAt", "deletedAt"], now),
        **words,
        "object": {**where, **what},
        # Newer than any inventory, which would otherwise find that the job is gone.
        "version": 2**50 + version,
        "phase": "Failed",
        "labels": {text: text} if text else {},
        "details": {text: text} if text else {},
        "queue": text or None,
        "resources": {},
        "pods": {"desired": 1, "active": 0, "succeeded": 0, "failed": 1},
        "retries": 0,
        "transitions": [{"number": n, "event": e, "phase": p, "time": now} for n, (e, p) in life],
        "attempts": [{**attempt, "outcome": "Failed", "finishedAt": now}] if text else [],
    }
    publish(f"report.{uid}", body | fields)
    return uid


def keep_log(uid: str, pod: str, head: str, text: str) -> None:
    """As the builder sends that of a failed build."""

    def packed(lines: str) -> str:
        deflate = zlib.compressobj(wbits=-zlib.MAX_WBITS)
        return base64.b64encode(deflate.compress(lines.encode()) + deflate.flush()).decode()

    log = {"role": "Builder", "index": 0, "attempt": 1, "pod": pod, "container": "build"}
    log |= {"head": packed(head), "text": packed(text), "cut": True, "live": False}
    publish(f"log.{uid}.0", {"cluster": "default", "uid": uid, "leader": True, "log": log})
