"""Reading a checkpoint's JSON files, with errors that name the file."""

import json
from pathlib import Path
from typing import Any

from pallasite.model.errors import CheckpointError


def read_json(path: Path) -> dict[str, Any]:
    """The file's object, in whichever Unicode encoding it was saved; empty if there is no such file."""
    if not path.is_file():
        return {}
    try:
        content = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise CheckpointError(f"{path} cannot be read as JSON ({error}); mend it or download it again") from None
    if not isinstance(content, dict):
        raise CheckpointError(f"{path} should hold a JSON object; mend it or download it again")
    return content
