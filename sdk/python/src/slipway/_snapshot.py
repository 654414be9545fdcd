"""Packs a script's folder by the rules of `slipway run`."""

import gzip
import io
import os
import stat
import tarfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from slipway import _ignore
from slipway._errors import SnapshotError

IGNORE_FILE = ".slipwayignore"
MAX_BYTES = 4 << 20
MAX_UNPACKED_BYTES = 64 << 20
MAX_ENTRIES = 10_000
# The start of 2000. Python cannot put files from before 1980 in a wheel.
MODIFIED = 946_684_800
# Files that often hold credentials, which whoever may read ConfigMaps could then read.
CREDENTIALS = """
    .env .env[.~-]* *.env !.env.example !.env.sample !.env.template .envrc .netrc .npmrc .pypirc
    .git-credentials .aws/ .docker/ .kube/ .ssh/ kubeconfig credentials.json
    kaggle.json .pgpass .s3cfg **/.dvc/config.local **/huggingface/token
    id_rsa id_ecdsa id_ed25519 *.key *.p12 *.pem
"""
ADVICE = f"Name what the job does not need in {IGNORE_FILE}, and put data on a volume."


class Snapshot(NamedTuple):
    script: str
    archive: bytes
    warnings: list[str]


def take(script: str | os.PathLike[str]) -> Snapshot:
    """The same files give the same bytes, whoever packs them and when."""
    try:
        # Python too imports from the folder that a linked script is really in.
        path = Path(os.path.realpath(script, strict=True))
        if not path.is_file():
            raise SnapshotError(f"{path} is not a file.")
        walk = _Walk(path)
        return Snapshot(path.name, _pack(path.parent, walk.files), sorted(walk.warnings))
    except OSError as error:
        raise SnapshotError(f"Cannot read {error.filename}: {error.strerror}") from error


class _Walk:
    def __init__(self, script: Path) -> None:
        self.script, self.folder = script, script.parent
        self.credentials = _ignore.parse(self.folder, CREDENTIALS.split())
        self.files: list[tarfile.TarInfo] = []
        self.warnings: list[str] = []
        self.entries: Counter[str] = Counter()
        self.count = 0
        # As for git, parents count only within a repository.
        folders = list(script.parents)
        depth = next((n for n, it in enumerate(folders) if (it / ".git").exists()), 0)
        git, own = (
            [rule for parent in folders[depth:0:-1] for rule in _ignore.read(parent / name)]
            for name in (".gitignore", IGNORE_FILE)
        )
        self._visit(self.folder, git, own)

    def _visit(self, folder: Path, git: list[_ignore.Rule], own: list[_ignore.Rule]) -> None:
        git = git + _ignore.read(folder / ".gitignore")
        own = own + _ignore.read(folder / IGNORE_FILE)
        for path in sorted(folder.iterdir()):
            found = path.lstat()
            is_folder = stat.S_ISDIR(found.st_mode)
            if path == self.script or self._takes(path, is_folder, git, own):
                self._count(path)
                if is_folder:
                    self._visit(path, git, own)
                else:
                    self._add(path, found)

    def _takes(
        self, path: Path, is_folder: bool, git: list[_ignore.Rule], own: list[_ignore.Rule]
    ) -> bool:
        marks = (os.path.exists(path / name) for name in ("pyvenv.cfg", "conda-meta"))
        if path.name in (".git", "__pycache__") or (is_folder and any(marks)):
            return False
        rule = _ignore.last_match(own, path, is_folder)
        if rule and (rule.ignores or rule.segments[-1] == path.name):
            return not rule.ignores
        if not rule and _ignore.is_ignored(git, path, is_folder):
            return False
        if _ignore.is_ignored(self.credentials, path, is_folder):
            self._leave_out(path, f"may hold credentials; `!{path.name}` in {IGNORE_FILE} takes it")
            return False
        return True

    def _count(self, path: Path) -> None:
        self.entries[path.relative_to(self.folder).parts[0]] += 1
        self.count += 1
        if self.count > MAX_ENTRIES:
            [(name, count)] = self.entries.most_common(1)
            where = f", most of them in {name}" if count > 1 else ""
            raise SnapshotError(f"{self.folder} has more than {MAX_ENTRIES} files{where}. {ADVICE}")

    def _add(self, path: Path, found: os.stat_result) -> None:
        file = tarfile.TarInfo(path.relative_to(self.folder).as_posix())
        file.mtime = MODIFIED
        if stat.S_ISREG(found.st_mode):
            file.size = found.st_size
            file.mode = 0o755 if found.st_mode & stat.S_IXUSR else 0o644
        elif not stat.S_ISLNK(found.st_mode):
            return self._leave_out(path, "is not a regular file")
        elif os.path.exists(path) and (target := path.resolve()).is_relative_to(self.folder):
            # It stays a link, so it cannot bring in a file that is left out.
            up = [".."] * file.name.count("/")
            file.type = tarfile.SYMTYPE
            file.linkname = Path(*up, target.relative_to(self.folder)).as_posix()
        else:
            return self._leave_out(path, "links to nothing inside the folder")
        self.files.append(file)

    def _leave_out(self, path: Path, why: str) -> None:
        self.warnings.append(f"{path.relative_to(self.folder)} is left out: it {why}")


def _pack(folder: Path, files: list[tarfile.TarInfo]) -> bytes:
    if sum(file.size for file in files) > MAX_UNPACKED_BYTES:
        raise _too_large(folder, files)
    archive = io.BytesIO()
    with (
        gzip.GzipFile(fileobj=archive, mode="wb", compresslevel=6, mtime=0) as compressed,
        tarfile.open(fileobj=compressed, mode="w", format=tarfile.GNU_FORMAT) as tar,
    ):
        for file in files:
            # An editor may have saved it since it was measured.
            data = (folder / file.name).read_bytes() if file.isfile() else b""
            file.size = len(data)
            tar.addfile(file, io.BytesIO(data))
            if archive.tell() > MAX_BYTES:
                break
    if archive.tell() > MAX_BYTES:
        raise _too_large(folder, files)
    return archive.getvalue()


def _too_large(folder: Path, files: list[tarfile.TarInfo]) -> SnapshotError:
    largest = sorted(files, key=lambda file: -file.size)[:5]
    rows = "".join(f"\n  {file.size / 2**20:10.1f} MiB  {file.name}" for file in largest)
    return SnapshotError(
        f"{folder} is too large: a snapshot may have {MAX_UNPACKED_BYTES >> 20} MiB, and "
        f"{MAX_BYTES >> 20} MiB once compressed. {ADVICE} The largest files:{rows}"
    )
