"""Text files as editors and spreadsheets save them."""

import json
from pathlib import Path

from feint.core.errors import Refusal, describe


def read_text(path: Path) -> str:
    """UTF-8, UTF-16 or UTF-32, with or without a byte-order mark. Line ends stay as they are."""
    try:
        content = path.read_bytes()
        return content.decode(json.detect_encoding(content))
    except OSError as error:
        raise Refusal(f"could not read {path}: {describe(error)}") from None
    except UnicodeDecodeError as error:
        line = error.object[: error.start].count(b"\n") + 1
        raise Refusal(
            f"{path} is not UTF-8 text (see line {line}): save it with the encoding UTF-8, "
            "which spreadsheets call 'CSV UTF-8'"
        ) from None
