"""Prints every job's events from NATS, and after a restart goes on where it stopped.

pip install nats-py
SLIPWAY_NATS_URL=nats://127.0.0.1:4222 python examples/consumer.py [--namespace NAME]
"""

import argparse
import asyncio
import contextlib
import json
import os
from collections import OrderedDict
from typing import Any

import nats
from nats.js.api import ConsumerConfig

REMEMBERED_IDS = 100_000


def handle(event: dict[str, Any]) -> None:
    """Put your own work here. After a crash it may see an event again, with the same `id`."""
    job = event["data"]
    print(event["subject"], job["sequence"], event["type"], job["message"], flush=True)


async def consume(url: str, namespace: str, name: str) -> None:
    seen: OrderedDict[str, None] = OrderedDict()
    async with await nats.connect(url, max_reconnect_attempts=-1) as connection:
        # NATS keeps a durable consumer's place. One message at a time keeps their order.
        subscription = await connection.jetstream().pull_subscribe(
            f"slipway.events.v1.{namespace}.>",
            durable=name,
            stream="SLIPWAY_EVENTS",
            config=ConsumerConfig(max_ack_pending=1),
        )
        while True:
            try:
                (message,) = await subscription.fetch(timeout=5)
            except asyncio.TimeoutError:
                continue
            event = json.loads(message.data)
            if event["id"] not in seen:
                handle(event)
            seen[event["id"]] = None
            if len(seen) > REMEMBERED_IDS:
                seen.popitem(last=False)
            await message.ack()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Prints jobs' events from NATS.")
    parser.add_argument("--url", default=os.environ.get("SLIPWAY_NATS_URL", "nats://127.0.0.1"))
    parser.add_argument("--namespace", default="*")
    parser.add_argument("--name", default="python-example", help="the durable consumer's name")
    options = parser.parse_args()
    with contextlib.suppress(KeyboardInterrupt):
        asyncio.run(consume(options.url, options.namespace, options.name))
