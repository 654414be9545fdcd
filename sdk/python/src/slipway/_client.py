import base64
import logging
import math
import os
import random
import ssl
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import closing
from datetime import datetime
from functools import partial
from typing import Any, Literal, Protocol, TypeVar, overload

from typing_extensions import TypedDict, Unpack

from slipway import _kubeconfig, _snapshot
from slipway._errors import JobFailed, Refused, SlipwayError, Unavailable
from slipway._tokens import Token, Tokens
from slipway._transport import Frames, Transport
from slipway.api import Api
from slipway.models import Attempt, Event, Job, JobManifest, Lineage, Log, RunManifests, Submitted

FINISHED = ("Succeeded", "Failed", "Deleted")
# How long a job that Kubernetes has accepted may take to show in history.
HISTORY_LAG = 120
LONGEST_PAUSE = 5

# A job, or the name of the newest job of that name in the client's namespace.
JobRef = Job | Submitted | str
T = TypeVar("T")

log = logging.getLogger("slipway")


class RunOptions(TypedDict, total=False):
    """The flags of `slipway run`. `volumes` gives the path at which each claim is mounted."""

    name: str
    workers: int
    gpus: int
    cpu: str
    memory: str
    image: str
    env: Mapping[str, str]
    volumes: Mapping[str, str]
    queue: str
    labels: Mapping[str, str]
    after: JobRef


class Client:
    """A Slipway server, as one Kubernetes user. Threads may share it.

    `url` defaults to SLIPWAY_URL. `token` defaults to SLIPWAY_TOKEN, then to the kubeconfig's,
    then to the pod's service account. `namespace` defaults to that of the kubeconfig's context.
    `api` has a generated method for every route.
    """

    def __init__(
        self,
        url: str | None = None,
        *,
        token: str | None = None,
        namespace: str | None = None,
        kubeconfig: str | os.PathLike[str] | None = None,
        context: str | None = None,
        verify: ssl.SSLContext | bool = True,
    ) -> None:
        url = url or os.environ.get("SLIPWAY_URL")
        if not url:
            raise SlipwayError("Give the Slipway server's address as `url` or in SLIPWAY_URL.")
        fixed = token or os.environ.get("SLIPWAY_TOKEN")
        user = _kubeconfig.User() if fixed and namespace else _kubeconfig.load(kubeconfig, context)
        tokens = Tokens(lambda _: Token(fixed)) if fixed else Tokens.of(user)
        self.namespace = namespace or user.namespace
        self._transport = Transport(url, tokens, verify)
        self.api = Api(self._transport)

    def __enter__(self) -> "Client":
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._transport.close()

    def submit(self, manifest: JobManifest | dict[str, Any], *, dry_run: bool = False) -> Submitted:
        """Creates a job, in the namespace that it names or else the client's. Never retried."""
        if isinstance(manifest, dict):
            named = (manifest.get("metadata") or {}).get("namespace")
        else:
            named = manifest.metadata.namespace
        job = self.api.submit_job(manifest, namespace=named or self.namespace, dry_run=dry_run)
        for warning in job.warnings:
            warnings.warn(f"{job.name}: {warning}", stacklevel=2)
        return job

    @overload
    def run(
        self,
        script: str | os.PathLike[str],
        args: Sequence[object] = (),
        *,
        dry_run: Literal[False] = False,
        **options: Unpack[RunOptions],
    ) -> Submitted: ...

    @overload
    def run(
        self,
        script: str | os.PathLike[str],
        args: Sequence[object] = (),
        *,
        dry_run: Literal[True],
        **options: Unpack[RunOptions],
    ) -> RunManifests: ...

    def run(
        self,
        script: str | os.PathLike[str],
        args: Sequence[object] = (),
        *,
        dry_run: bool = False,
        **options: Unpack[RunOptions],
    ) -> Submitted | RunManifests:
        """Runs a script under torchrun, from a snapshot of its folder. Never retried.

        With `dry_run` it gives the manifests, and creates nothing.
        """
        if isinstance(args, str):
            raise TypeError('args is a list, such as ["--lr", 3e-4], and not one string.')
        if unknown := options.keys() - RunOptions.__annotations__.keys():
            raise TypeError(f"run() has no option {min(unknown)!r}.")
        snapshot = _snapshot.take(script)
        for warning in snapshot.warnings:
            warnings.warn(warning, stacklevel=2)
        volumes, after = options.get("volumes") or {}, options.get("after")
        body = {
            **options,
            "namespace": self.namespace,
            "script": snapshot.script,
            "args": [str(arg) for arg in args],
            "volumes": [{"claim": claim, "path": path} for claim, path in volumes.items()],
            "after": f"{after.kind}/{after.name}" if isinstance(after, Job | Submitted) else after,
            "archive": base64.b64encode(snapshot.archive).decode(),
        }
        reply = self.api.submit_run(body, dry_run=dry_run)
        result = RunManifests.model_validate(reply) if dry_run else Submitted.model_validate(reply)
        for warning in result.warnings:
            warnings.warn(f"{snapshot.script}: {warning}", stacklevel=2)
        return result

    def code(self, job: JobRef) -> bytes:
        """The snapshot that a job from `run` ran, as a gzipped tar."""
        return self.api.get_code(self._find(job).uid)

    def lineage(self, work: JobRef) -> Lineage:
        """The work, or the build that made the image of this digest, and all that led to it."""
        # No job's name has a colon.
        if isinstance(work, str) and ":" in work:
            return self.api.get_image_lineage(image=work, namespace=self.namespace)
        return self.api.get_lineage(self._find(work).uid)

    def get(self, job: JobRef) -> Job:
        """The job as it stands now, with its likely `cause` if something has gone wrong."""
        return self.api.get_job(self._find(job).uid)

    def wait(
        self,
        job: JobRef,
        phase: Literal["Succeeded", "Running", "Queued", "Suspended"] = "Succeeded",
        *,
        timeout: float | None = None,
    ) -> Job:
        """Returns once the job is in `phase`, or has succeeded. It retries through outages.

        Raises `JobFailed` if it fails or is deleted, and `TimeoutError` after `timeout` seconds.
        """
        job = self._find(job)
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        pauses = _pauses()
        while True:
            now = _patiently(job, partial(self.api.get_job, job.uid), deadline)
            if now.phase in (phase, "Succeeded"):
                return now
            if now.phase in FINISHED:
                raise JobFailed(now)
            _pause(pauses, deadline, f"{job.name} is still {now.phase}. {now.message}")

    def logs(
        self,
        job: JobRef,
        replica: str | None = None,
        *,
        attempt: int | None = None,
        container: str | None = None,
    ) -> list[Log]:
        """The start and end of each log, also of pods that are gone. `replica` is like `ps-1`."""
        uid = self._find(job).uid
        fetch = partial(self.api.list_job_logs, uid, replica=replica, attempt=attempt)
        return list(_items(partial(fetch, container=container)))

    def attempts(self, job: JobRef) -> Iterator[Attempt]:
        """The ended runs of a job's replicas."""
        return _items(partial(self.api.list_job_attempts, self._find(job).uid))

    def erase(self, job: Job | Submitted) -> None:
        """Erases a deleted job from history, for good. It takes the job, since a name may recur."""
        self.api.erase_job(job.uid)

    def events(self, job: JobRef, *, follow: bool = False) -> Iterator[Event]:
        """A job's events in order, each once. With `follow`, until it has finished."""
        job = self._find(job)

        def read() -> list[Event]:
            return list(_items(partial(self.api.list_job_events, job.uid)))

        if not follow:
            yield from read()
            return
        seen = 0
        stream = partial(self.api.stream_events, namespace=job.namespace, uid=job.uid)
        # The stream only says when to read, so no event is missed between it and the list.
        with closing(_resuming(stream, None)) as frames:
            for _ in frames:
                fresh = [it for it in _patiently(job, read) if it.data.sequence > seen]
                yield from fresh
                if fresh and fresh[-1].data.phase in FINISHED:
                    return
                seen = fresh[-1].data.sequence if fresh else seen

    def watch(
        self,
        *,
        all_namespaces: bool = False,
        kind: str | None = None,
        label_selector: str | None = None,
        cursor: int | None = None,
    ) -> Iterator[tuple[int, Event]]:
        """Many jobs' events, each with its cursor, from now or from after `cursor`. Never ends."""
        namespace = None if all_namespaces else self.namespace
        stream = partial(
            self.api.stream_events, namespace=namespace, kind=kind, label_selector=label_selector
        )
        with closing(_resuming(stream, cursor)) as frames:
            for frame in frames:
                if frame.data:
                    yield frame.cursor, Event.model_validate_json(frame.data)

    def history(
        self,
        *,
        all_namespaces: bool = False,
        name: str | None = None,
        search: str | None = None,
        kind: str | None = None,
        phase: str | None = None,
        queue: str | None = None,
        label_selector: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
        sort: Literal["newest", "oldest", "name", "finished"] = "newest",
    ) -> Iterator[Job]:
        """Jobs past and present. Pages are fetched as they are needed."""
        return _items(
            partial(
                self.api.list_jobs,
                namespace=None if all_namespaces else self.namespace,
                name=name,
                search=search,
                kind=kind,
                phase=phase,
                queue=queue,
                label_selector=label_selector,
                created_after=created_after,
                created_before=created_before,
                sort=sort,
            )
        )

    def _find(self, job: JobRef) -> Job | Submitted:
        if not isinstance(job, str):
            return job
        found = job and self.api.list_jobs(namespace=self.namespace, name=job, page_size=1).items
        if not found:
            raise Refused(404, f"History has no job {job!r} in the namespace {self.namespace}.")
        return found[0]


class _Page(Protocol[T]):
    items: list[T]
    next_page_token: str | None


def _items(fetch: Callable[..., _Page[T]]) -> Iterator[T]:
    token = None
    while True:
        page = fetch(page_token=token)
        yield from page.items
        if not (token := page.next_page_token):
            return


def _patiently(job: Job | Submitted, read: Callable[[], T], deadline: float = math.inf) -> T:
    """Retries during outages, and while a new job is not yet in history."""
    pauses, lag_ends = _pauses(), time.monotonic() + HISTORY_LAG
    while True:
        try:
            return read()
        except (Unavailable, Refused) as error:
            if isinstance(error, Unavailable):
                lag_ends = time.monotonic() + HISTORY_LAG
            else:
                is_overdue = deadline == math.inf and time.monotonic() > lag_ends
                if error.status != 404 or isinstance(job, Job) or is_overdue:
                    raise
            log.warning("Still waiting for %s: %s", job.name, error)
            _pause(pauses, deadline, str(error))


def _resuming(open_stream: Callable[..., Frames], cursor: int | None) -> Frames:
    """Resumes from the last cursor whenever the stream breaks or its token expires."""
    pauses, has_opened = _pauses(), False
    while True:
        is_open = False
        try:
            with closing(open_stream(cursor=cursor)) as frames:
                for frame in frames:
                    cursor, has_opened, is_open = frame.cursor, True, True
                    pauses = _pauses() if frame.data else pauses
                    yield frame
        except Unavailable as error:
            if not has_opened:
                raise
            log.warning("The stream of events broke off, and will resume: %s", error)
        except Refused as error:
            if error.status != 401 or not is_open:
                raise
        time.sleep(next(pauses))


def _pauses() -> Iterator[float]:
    pause = 0.2
    while True:
        yield random.uniform(pause / 2, pause)
        pause = min(pause * 1.5, LONGEST_PAUSE)


def _pause(pauses: Iterator[float], deadline: float, why: str) -> None:
    left = deadline - time.monotonic()
    if left <= 0:
        raise TimeoutError(why)
    time.sleep(min(next(pauses), left))
