"""Submit machine-learning jobs to Slipway, follow them, and read their history."""

from slipway import models
from slipway._client import Client
from slipway._errors import (
    CredentialsError,
    JobFailed,
    Refused,
    SlipwayError,
    SnapshotError,
    Unavailable,
)

__all__ = [
    "Client",
    "CredentialsError",
    "JobFailed",
    "Refused",
    "SlipwayError",
    "SnapshotError",
    "Unavailable",
    "models",
]
