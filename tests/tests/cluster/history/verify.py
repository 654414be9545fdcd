"""Checks one notification's signature and schema, and prints the type of its event."""

import base64
import json
import sys
from pathlib import Path

import jsonschema  # type: ignore[import-untyped, import-not-found, unused-ignore]
import standardwebhooks  # type: ignore[import-not-found, unused-ignore]

given = json.load(sys.stdin)
*values, body = given["request"]
names = ["webhook-id", "webhook-timestamp", "webhook-signature"]
key = "whsec_" + base64.b64encode(bytes(given["key"])).decode()
event = standardwebhooks.Webhook(key).verify(body, dict(zip(names, values, strict=True)))
jsonschema.validate(event, json.loads(Path(sys.argv[1]).read_text()))
print(event["type"])
