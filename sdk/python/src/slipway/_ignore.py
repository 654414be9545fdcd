"""Git's ignore patterns, matched against one file or folder at a time."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import NamedTuple

# The named sets that fnmatch lacks, and that a file's name is likely to need.
SETS = {
    "[:alnum:]": "a-zA-Z0-9",
    "[:alpha:]": "a-zA-Z",
    "[:digit:]": "0-9",
    "[:lower:]": "a-z",
    "[:upper:]": "A-Z",
    "[:xdigit:]": "a-fA-F0-9",
    "[:blank:]": " \t",
    "[:space:]": " \t\r\n",
}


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
            plain = re.sub(r"\\(.)|\[\^|\[:\w+:\]", _for_fnmatch, pattern.removeprefix("/"))
            segments = plain.split("/") if "/" in pattern else ["**", plain]
            rules.append(Rule(base, segments, line.endswith("/"), not line.startswith("!")))
    return rules


def read(file: Path) -> list[Rule]:
    try:
        return parse(file.parent, file.read_text("utf-8-sig", "replace").split("\n"))
    except FileNotFoundError:
        return []


def is_ignored(rules: Sequence[Rule], path: Path, is_folder: bool) -> bool:
    rule = last_match(rules, path, is_folder)
    return rule is not None and rule.ignores


def last_match(rules: Sequence[Rule], path: Path, is_folder: bool) -> Rule | None:
    """Each rule's base must be a parent of `path`."""
    for rule in reversed(rules):
        names = path.parts[len(rule.base.parts) :]
        if (is_folder or not rule.only_folders) and _matches(rule.segments, names):
            return rule
    return None


def _for_fnmatch(found: re.Match[str]) -> str:
    if found[1] is None:
        return "[!" if found[0] == "[^" else SETS.get(found[0], found[0])
    return f"[{found[1]}]" if found[1] in "*?[" else found[1]


def _matches(segments: Sequence[str], names: Sequence[str]) -> bool:
    if not segments or not names:
        return not segments and not names
    first, *rest = segments
    if first == "**":
        return not rest or any(_matches(rest, names[skip:]) for skip in range(len(names)))
    return fnmatchcase(names[0], first) and _matches(rest, names[1:])
