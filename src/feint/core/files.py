"""Files that survive a kill, and the fingerprints that say whether work may resume."""

import hashlib
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor


def scratch_path(path: Path) -> Path:
    return path.with_name(path.name + ".tmp")


def write_whole(path: Path, content: bytes) -> None:
    """A kill leaves the old content or the new, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    scratch = scratch_path(path)
    scratch.write_bytes(content)
    scratch.replace(path)


def fingerprint(parts: Iterable[object]) -> str:
    """A short digest of tensors, bytes and anything with a stable repr."""
    digest = hashlib.sha256()
    for part in parts:
        if isinstance(part, Tensor):
            digest.update(repr((tuple(part.shape), part.dtype)).encode())
            digest.update(part.detach().cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
        else:
            digest.update(part if isinstance(part, bytes) else repr(part).encode())
    return digest.hexdigest()[:24]


def file_name(*parts: object) -> str:
    """Readable, safe on any file system, and distinct for distinct parts."""
    readable = re.sub(r"[^A-Za-z0-9]+", "-", str(parts[0] or ""))[-48:].strip("-")
    return f"{readable}_{fingerprint(parts)[:12]}"


def differences(stored: Any, wanted: Any, place: str = "") -> list[str]:
    """Where two JSON records disagree. `source` and `given` say only how to find a thing again."""
    if isinstance(stored, list) and isinstance(wanted, list) and len(stored) == len(wanted):
        stored, wanted = dict(enumerate(stored)), dict(enumerate(wanted))
    if isinstance(stored, dict) and isinstance(wanted, dict):
        # Format 1 recorded neither `held` nor `trained`, which takes the place of `weights`.
        ignored = {"source", "given", *({"held", "trained"} - stored.keys())}
        ignored |= {"weights"} if "trained" in stored else set()
        return [
            difference
            for key in stored | wanted
            if key not in ignored
            for difference in differences(stored.get(key), wanted.get(key), f"{place}.{key}")
        ]
    if stored == wanted:
        return []
    return [f"{place.lstrip('.')} was {str(stored)[:80]}, and is now {str(wanted)[:80]}"]
