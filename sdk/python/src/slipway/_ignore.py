"""Git's ignore patterns, matched against one file or folder at a time."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple


class Rule(NamedTuple):
    base: Path
    segments: list[str]
    only_folders: bool
    ignores: bool


def parse(base: Path, lines: Iterable[str]) -> list[Rule]:
    rules = []
    for line in lines:
        line = re.sub(r"(?<!\\)\s+$", "", line)
        pattern = line.removeprefix("!").removesuffix("/")
        if pattern and not line.startswith("#"):
            # fnmatch escapes with brackets, and negates a set only with `!`.
            plain = re.sub(r"\\(.)|\[\^", _for_fnmatch, pattern.removeprefix("/"))
            segments = plain.split("/") if "/" in pattern else ["**", plain]
            rules.append(Rule(base, segments, line.endswith("/"), not line.startswith("!")))
    return rules


def read(file: Path) -> list[Rule]:
    try:
        return parse(file.parent, file.read_text("utf-8-sig", "replace").split("\n"))
    except FileNotFoundError:
        return []


def is_ignored(rules: Sequence[Rule], path: Path, is_folder: bool) -> bool | None:
    """What the last matching rule says. Each rule's base must be a parent of `path`."""
    for rule in reversed(rules):
        names = path.parts[len(rule.base.parts) :]
        if (is_folder or not rule.only_folders) and _matches(rule.segments, names):
            return rule.ignores
    return None


def _for_fnmatch(found: re.Match[str]) -> str:
    if found[1] is None:
        return "[!"
    return f"[{found[1]}]" if found[1] in "*?[" else found[1]


def _matches(segments: Sequence[str], names: Sequence[str]) -> bool:
    if not segments or not names:
        return not segments and not names
    first, *rest = segments
    if first == "**":
        return not rest or any(_matches(rest, names[skip:]) for skip in range(len(names)))
    return fnmatchcase(names[0], first) and _matches(rest, names[1:])
