from slipway.models import Job


class SlipwayError(Exception):
    """The base of this package's errors."""


class CredentialsError(SlipwayError):
    """No token could be obtained."""


class SnapshotError(SlipwayError):
    """A script's folder cannot be read, or is too large."""


class Unavailable(SlipwayError):
    """The server cannot answer now, and may later."""


class Refused(SlipwayError):
    """The server, or Kubernetes behind it, refused the request."""

    def __init__(self, status: int, detail: str) -> None:
        super().__init__(status, detail)
        self.status = status
        self.detail = detail

    def __str__(self) -> str:
        return f"{self.detail} (HTTP {self.status})"


class JobFailed(SlipwayError):
    """A job failed or was deleted while it was waited for. `job.cause` says why."""

    def __init__(self, job: Job) -> None:
        super().__init__(job)
        self.job = job

    def __str__(self) -> str:
        job = self.job
        why = job.cause.summary if job.cause else job.message
        return f"{job.kind} {job.namespace}/{job.name} ended as {job.phase}. {why}".strip()
