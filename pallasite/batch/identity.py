"""What makes two runs the same job, and the file beside the output that records it.

The digests are part of the stored format: a change to what they cover needs a new format version.
"""

import dataclasses
import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallasite.batch.errors import BatchError

FORMAT_VERSION = 1
# The other options change only speed, memory and rounding.
ANSWER_CHANGING_OPTIONS = (
    "dtype",
    "quantization",
    "kv_cache_dtype",
    "max_model_len",
    "load_format",
    "seed",
    "allow_control_tokens",
)
START_OVER = "name another output, or delete this one to start over"


@dataclass(frozen=True)
class Identity:
    input: str  # as the first run named it; only the digests and settings are compared
    input_digest: str
    model: str
    model_digest: str
    settings: dict[str, Any]  # only those that are not at their default, so that a release may add new ones
    named_templates_digest: str | None = None  # a job file without it is resumed without that check

    @classmethod
    def read_beside(cls, output: Path) -> "Identity":
        path = job_file(output)
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                stored["settings"] = dict(stored["settings"])
                names = stored.keys() & {field.name for field in dataclasses.fields(cls)}
                return cls(**{name: stored[name] for name in names})
        except FileNotFoundError:
            raise BatchError(
                f"{output} is not empty, and has no {path.name} beside it to say which job wrote it; {START_OVER}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BatchError(f"{path} is damaged or cannot be read ({error!r}); restore it, or {START_OVER}") from None
        raise BatchError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}; upgrade Pallasite"
        )

    def write_beside(self, output: Path) -> None:
        """Only beside an empty output, whose job file is never read: a torn one does no harm."""
        with job_file(output).open("w") as file:
            print(json.dumps({"format_version": FORMAT_VERSION, **dataclasses.asdict(self)}, indent=2), file=file)
            file.flush()
            os.fsync(file.fileno())

    def check_resumes(self, first: "Identity", output: Path) -> None:
        if self.input_digest != first.input_digest:
            problem = f"another input ({first.input}, as it was then)"
        elif self.model_digest != first.model_digest:
            problem = f"another model ({first.model}, as it was then)"
        elif first.named_templates_digest not in (None, self.named_templates_digest):
            problem = f"other chat templates (those of {first.model}, as it was then)"
        elif self.settings != first.settings:
            names = sorted({*first.settings, *self.settings})
            changes = ((name, first.settings.get(name, ...), self.settings.get(name, ...)) for name in names)
            listed = "; ".join(
                f"{name} was {_shown(old)}, not {_shown(new)}" for name, old, new in changes if old != new
            )
            problem = f"other settings ({listed})"
        else:
            return
        raise BatchError(f"{output} belongs to a job with {problem}; use the same to resume it, {START_OVER}")


def job_file(output: Path) -> Path:
    return output.with_name(output.name + ".job")


def _shown(value: Any) -> str:
    return "the default" if value is ... else json.dumps(value)[:80]
