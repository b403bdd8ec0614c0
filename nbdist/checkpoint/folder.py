"""A checkpoint's folder, and how one checkpoint replaces another atomically.

Each save writes data files under names of its own, beside the previous save's. Renaming the new
``.metadata`` over the old is the one act that commits it. That file is Distributed Checkpoint's
pickle, then a trailer that `pickle.load` never reaches::

    pickle | manifest as JSON | length of the JSON (8 bytes) | SHA-256 of all that | MAGIC
"""

import hashlib
import json
import os
import re
import zlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

FORMAT = 1
METADATA = ".metadata"

_MAGIC = b"nbdist checkpoint\n"
_OURS = re.compile(r"__nbdist-[0-9a-f]{12}-.*\.(distcp|tmp)")


class CheckpointError(RuntimeError):
    """A checkpoint can't be saved or loaded. The job, and the last checkpoint, are as they were."""


class Digest(NamedTuple):
    size: int
    crc32: int


class Manifest(NamedTuple):
    files: dict[str, Digest]
    metadata: bytes
    """Distributed Checkpoint's pickled metadata."""


def digest(path: Path) -> Digest:
    size = crc = 0
    with path.open("rb") as file:
        while block := file.read(1 << 22):
            size, crc = size + len(block), zlib.crc32(block, crc)
    return Digest(size, crc)


def read_manifest(folder: Path) -> Manifest:
    """Nothing is unpickled here, so a foreign file is refused unread."""
    if not (folder / METADATA).is_file():
        problem = "holds no checkpoint" if folder.exists() else "does not exist"
        raise CheckpointError(f"{folder} {problem}. Give the folder that job.save() was given.")
    data = (folder / METADATA).read_bytes()
    if not data.endswith(_MAGIC) and not _own_files(folder):
        raise CheckpointError(
            f"{folder} holds a checkpoint that nbdist did not write. Load that with the tool that "
            "wrote it, before nbdist.distribute()."
        )
    body, checksum = data[: -32 - len(_MAGIC)], data[-32 - len(_MAGIC) :]
    if hashlib.sha256(body).digest() + _MAGIC != checksum:
        raise _damaged(folder, f"{METADATA} is truncated or altered")
    start = len(body) - 8 - int.from_bytes(body[-8:], "little")
    manifest = json.loads(body[start:-8])
    if manifest["format"] != FORMAT:
        raise CheckpointError(
            f"{folder} is in checkpoint format {manifest['format']}, and this nbdist reads format "
            f"{FORMAT}. Upgrade nbdist."
        )
    return Manifest({name: Digest(*d) for name, d in manifest["files"].items()}, body[:start])


def verify(folder: Path, files: Iterable[tuple[str, Digest]]) -> None:
    for name, expected in files:
        path = folder / name
        if not path.is_file():
            raise _damaged(folder, f"{name} is missing")
        if (size := path.stat().st_size) != expected.size:
            cut = "truncated to" if size < expected.size else "now"
            raise _damaged(folder, f"{name} is {cut} {size:,} bytes, from {expected.size:,}")
        if digest(path) != expected:
            raise _damaged(folder, f"{name} fails its checksum")


def prepare(folder: Path) -> None:
    """Make the folder, and clear out what interrupted saves have left in it."""
    folder.mkdir(parents=True, exist_ok=True)
    if (folder / METADATA).exists() and not _own_files(folder):
        raise CheckpointError(
            f"{folder} holds a checkpoint that nbdist did not write. Save to another folder."
        )
    sweep(folder)


def commit(folder: Path, token: str, index: bytes, files: Mapping[str, Digest]) -> None:
    for name in files:
        if not (folder / name).is_file():
            raise CheckpointError(
                f"trainer0 can't see {folder / name}, which a worker has written. Save to a folder "
                "that all hosts share, and that no other job saves to."
            )
    manifest = json.dumps({"format": FORMAT, "files": files}).encode()
    body = index + manifest + len(manifest).to_bytes(8, "little")
    draft = folder / f"__nbdist-{token}-metadata.tmp"
    with draft.open("wb") as file:
        file.write(body + hashlib.sha256(body).digest() + _MAGIC)
        file.flush()
        os.fsync(file.fileno())
    _sync_names(folder)
    draft.replace(folder / METADATA)
    _sync_names(folder)
    sweep(folder)


def sweep(folder: Path) -> None:
    """Delete nbdist's files that the committed checkpoint does not use. If in doubt, keep them."""
    with suppress(CheckpointError, OSError):
        used = read_manifest(folder).files if (folder / METADATA).exists() else {}
        for path in _own_files(folder):
            if path.name not in used:
                path.unlink(missing_ok=True)


def _own_files(folder: Path) -> list[Path]:
    return [path for path in folder.iterdir() if _OURS.fullmatch(path.name)]


def _sync_names(folder: Path) -> None:
    with suppress(OSError):  # Not every file system can sync a directory.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _damaged(folder: Path, how: str) -> CheckpointError:
    return CheckpointError(
        f"The checkpoint in {folder} is damaged: {how}. Copy the whole folder again, or load "
        "another checkpoint."
    )
