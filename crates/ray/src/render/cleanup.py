"""Removes a cluster's keys from Redis. It runs in the image of the cluster's head."""

import inspect
import os
import sys
from urllib.parse import urlsplit

from ray._private.gcs_utils import cleanup_redis_storage

first = os.environ["RAY_REDIS_ADDRESS"].split(",")[0]
address = urlsplit(first if "://" in first else f"redis://{first}")
known = {
    "host": address.hostname,
    "port": address.port or 6379,
    "use_ssl": address.scheme == "rediss",
    "username": os.environ.get("REDIS_USERNAME", address.username),
    "password": os.environ.get("REDIS_PASSWORD", address.password or ""),
    "storage_namespace": os.environ["RAY_external_storage_namespace"],  # noqa: SIM112
}
# Older versions of Ray take no user name.
taken = inspect.signature(cleanup_redis_storage).parameters
if not cleanup_redis_storage(**{name: known[name] for name in known if name in taken}):
    sys.exit("Redis did not delete every key.")
