"""Finds the current user and namespace as kubectl does."""

import json
import os
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import yaml

from slipway._errors import CredentialsError

IN_POD = Path("/var/run/secrets/kubernetes.io/serviceaccount")

Fields = dict[str, Any]


@dataclass
class User:
    fields: Fields = field(default_factory=dict, repr=False)
    cluster: Fields = field(default_factory=dict, repr=False)
    namespace: str = "default"
    name: str = ""
    # The kubeconfig that defines the user. Paths in `fields` start from its directory.
    file: Path = Path()
    # The fields are newer than the file, which could not be written.
    is_unsaved: bool = False

    def reload(self) -> None:
        if not self.is_unsaved:
            self.fields = _entry(_read(self.file), "user", self.name) or self.fields

    def save(self) -> None:
        """Replaces the user in its file, under the lock that kubectl takes."""
        self.is_unsaved = True
        lock = self.file.with_name(f"{self.file.name}.lock")
        lock.touch(exist_ok=False)
        try:
            config, target = _read(self.file), self.file.resolve()
            (_entry(config, "user", self.name) or {}).update(self.fields)
            is_json = target.read_bytes().lstrip().startswith(b"{")
            with tempfile.NamedTemporaryFile("w", dir=target.parent, delete=False) as new:
                new.write(json.dumps(config, indent=2) if is_json else yaml.safe_dump(config))
            os.replace(new.name, target)
            self.is_unsaved = False
        finally:
            lock.unlink()


def load(kubeconfig: str | os.PathLike[str] | None, context: str | None) -> User:
    """Of several files in KUBECONFIG, the first to define a name wins."""
    if kubeconfig:
        files = [Path(kubeconfig).expanduser()]
    else:
        listed = os.environ.get("KUBECONFIG") or os.path.expanduser("~/.kube/config")
        files = [Path(name) for name in listed.split(os.pathsep) if os.path.isfile(name)]
    configs = {file.absolute(): _read(file) for file in files}

    def find(kind: str, name: object) -> tuple[Path, Fields | None]:
        entries = ((file, _entry(config, kind, name)) for file, config in configs.items())
        return next((pair for pair in entries if pair[1] is not None), (Path(), None))

    current = (config.get("current-context") for config in configs.values())
    context = context or next(filter(None, current), None)
    if not context:
        return _service_account()
    _, chosen = find("context", context)
    if chosen is None:
        raise CredentialsError(f"The kubeconfig has no context {context!r}.")
    name = chosen.get("user", "")
    file, fields = find("user", name)
    cluster = find("cluster", chosen.get("cluster"))[1]
    return User(fields or {}, cluster or {}, chosen.get("namespace") or "default", name, file)


def _service_account() -> User:
    if not (IN_POD / "token").exists():
        return User()
    namespace = (IN_POD / "namespace").read_text().strip()
    return User({"tokenFile": str(IN_POD / "token")}, namespace=namespace)


def _read(file: Path) -> Fields:
    try:
        config = _parse(file.read_bytes()) or {}
    except yaml.MarkedYAMLError as error:
        # Its own message quotes the line, which may hold a token.
        line = error.problem_mark.line + 1 if error.problem_mark else 1
        raise CredentialsError(f"{file}, line {line}: {error.problem}") from None
    except (OSError, yaml.YAMLError) as error:
        raise CredentialsError(f"Cannot read the kubeconfig {file}: {error}") from error
    if not isinstance(config, dict):
        raise CredentialsError(f"{file} is not a kubeconfig.")
    return config


def _parse(text: bytes) -> object:
    try:
        # JSON may be indented with tabs, which YAML refuses.
        return json.loads(text)
    except ValueError:
        return yaml.safe_load(text)


def _entry(config: Fields, kind: str, name: object) -> Fields | None:
    for entry in config.get(f"{kind}s") or []:
        if not isinstance(entry, dict) or not isinstance(entry.get(kind) or {}, dict):
            raise CredentialsError(f"Each of a kubeconfig's {kind}s needs a name and a {kind}.")
        if entry.get("name") == name:
            return entry.get(kind) or {}
    return None
