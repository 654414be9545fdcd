"""Bearer tokens, renewed as they expire."""

import base64
import json
import logging
import math
import os
import ssl
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from typing import NamedTuple

import httpx
from pydantic import AwareDatetime, TypeAdapter

from slipway._errors import CredentialsError, Unavailable
from slipway._kubeconfig import Fields, User

NO_TOKEN = (
    "The server needs a bearer token, and the kubeconfig has none; a client certificate works only "
    "with Kubernetes itself. Make a token with `kubectl create token SERVICE_ACCOUNT`, and pass it "
    "as `token` or in SLIPWAY_TOKEN."
)
# A token is renewed this many seconds before it expires.
MARGIN = 10
# Leaves a person time to sign in through a browser.
PLUGIN_TIMEOUT = 300

log = logging.getLogger("slipway")


class Token(NamedTuple):
    value: str
    expires: float = math.inf


class Tokens:
    """Keeps the token that `issue` gives. It passes `issue` the one to be replaced."""

    def __init__(self, issue: Callable[[str], Token]) -> None:
        self._issue = issue
        self._token = Token("", expires=0)
        self._lock = threading.Lock()

    @classmethod
    def of(cls, user: User) -> "Tokens":
        return cls(lambda stale: _issue(user, stale))

    def get(self) -> str:
        with self._lock:
            if self._token.expires - MARGIN <= time.time():
                self._token = self._issue(self._token.value)
            value = self._token.value.strip()
        if not (value.isascii() and value.isprintable()):
            raise CredentialsError("The token holds characters that no token has.")
        return value

    def forget(self, refused: str) -> None:
        with self._lock:
            if self._token.value.strip() == refused:
                self._token = Token(refused, expires=0)


def _issue(user: User, stale: str) -> Token:
    fields = user.fields
    try:
        if fields.get("tokenFile"):
            # The kubelet replaces a pod's token well before it expires.
            return Token((user.file.parent / fields["tokenFile"]).read_text(), time.time() + 60)
        if fields.get("token"):
            return Token(str(fields["token"]))
        if fields.get("exec"):
            return _from_plugin(user, fields["exec"])
        if fields.get("auth-provider"):
            return _from_oidc(user, stale)
    except (OSError, ValueError, KeyError, TypeError, subprocess.TimeoutExpired) as error:
        why = f"{error} is missing" if isinstance(error, KeyError) else error
        raise CredentialsError(f"Cannot get a token for the user {user.name!r}: {why}") from error
    return Token("")


def _from_plugin(user: User, plugin: Fields) -> Token:
    has_terminal = sys.stdin is not None and sys.stdin.isatty()
    spec: Fields = {"interactive": has_terminal and plugin.get("interactiveMode") != "Never"}
    if plugin.get("provideClusterInfo"):
        spec["cluster"] = _cluster_info(user.cluster)
    request = {"apiVersion": plugin["apiVersion"], "kind": "ExecCredential", "spec": spec}
    variables = {entry["name"]: entry["value"] for entry in plugin.get("env") or []}
    command = plugin["command"]
    program = user.file.parent / command if os.path.dirname(command) else command
    try:
        finished = subprocess.run(
            [program, *(plugin.get("args") or [])],
            env={**os.environ, **variables, "KUBERNETES_EXEC_INFO": json.dumps(request)},
            stdin=None if spec["interactive"] else subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            timeout=PLUGIN_TIMEOUT,
        )
    except FileNotFoundError:
        raise ValueError(f"{command} is not installed. {plugin.get('installHint') or ''}") from None
    if finished.returncode:
        raise ValueError(f"{command} exited with {finished.returncode}")
    status = json.loads(finished.stdout)["status"]
    expiry = status.get("expirationTimestamp")
    expires = TypeAdapter(AwareDatetime).validate_python(expiry).timestamp() if expiry else math.inf
    return Token(status.get("token") or "", expires)


def _cluster_info(cluster: Fields) -> Fields:
    info = {name: value for name, value in cluster.items() if name != "extensions"}
    for extension in cluster.get("extensions") or []:
        if extension["name"] == "client.authentication.k8s.io/exec":
            info["config"] = extension["extension"]
    return info


def _from_oidc(user: User, stale: str) -> Token:
    # kubectl may have renewed it meanwhile, and used up the refresh token in doing so.
    user.reload()
    provider = user.fields["auth-provider"]
    if provider["name"] != "oidc":
        raise ValueError(f"the auth-provider {provider['name']} needs an exec plugin instead")
    config = provider["config"]
    held = config.get("id-token")
    if not held or held == stale or _expiry(held) - MARGIN <= time.time():
        granted = _refresh(user, config)
        config["id-token"] = granted["id_token"]
        config["refresh-token"] = granted.get("refresh_token") or config["refresh-token"]
        try:
            user.save()
        except OSError as error:
            log.warning("Cannot keep the renewed token in %s: %s", user.file, error)
    return Token(config["id-token"], _expiry(config["id-token"]))


def _refresh(user: User, config: Fields) -> Fields:
    data, file = (config.get(f"idp-certificate-authority{end}") for end in ("-data", ""))
    verify: ssl.SSLContext | bool = True
    if data or file:
        authority = base64.b64decode(data) if data else (user.file.parent / str(file)).read_bytes()
        verify = ssl.create_default_context(cadata=authority.decode())
    issuer = config["idp-issuer-url"].rstrip("/")
    form = {"grant_type": "refresh_token", "refresh_token": config["refresh-token"]}
    secret = config.get("client-secret")
    try:
        with httpx.Client(verify=verify, timeout=30) as http:
            reply = http.get(f"{issuer}/.well-known/openid-configuration")
            if reply.is_success:
                endpoint = reply.json()["token_endpoint"]
                form["client_id"] = config["client-id"]
                # Providers must take a secret as basic authentication, yet some take only a field.
                if secret:
                    reply = http.post(endpoint, data=form, auth=(form["client_id"], secret))
                    form["client_secret"] = secret
                if not secret or reply.is_client_error:
                    reply = http.post(endpoint, data=form)
    except httpx.TransportError as error:
        raise Unavailable(f"Cannot reach {issuer} to renew the token: {error}") from error
    if reply.is_server_error:
        raise Unavailable(f"{issuer} cannot renew the token now (HTTP {reply.status_code}).")
    if not reply.is_success:
        raise ValueError(f"{issuer} did not renew it ({reply.text[:200]}); sign in again")
    return dict(reply.json())


def _expiry(jwt: str) -> float:
    claims = jwt.partition(".")[2].partition(".")[0]
    return float(json.loads(base64.urlsafe_b64decode(f"{claims}=="))["exp"])
