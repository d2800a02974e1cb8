"""What makes two runs the same job, and the file beside the output that records it.

The digests are part of the stored format: a change to what they cover needs a new format version.
"""

import dataclasses
import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pallasite.batch.errors import BatchError
from pallasite.batch.scratch import replacing

FORMAT_VERSION = 2
# The other options change only speed, memory and rounding.
ANSWER_CHANGING_OPTIONS = (
    "dtype",
    "quantization",
    "fp8_activations",
    "kv_cache_dtype",
    "max_model_len",
    "load_format",
    "seed",
    "allow_control_tokens",
    "generation_config",
    "override_generation_config",
    "tool_call_parser",
    "reasoning_parser",
)


@dataclass(frozen=True)
class Identity:
    input: str  # as the first run named it; only the digests and settings are compared
    input_digest: str
    model: str
    model_digest: str
    settings: dict[str, Any]  # only those that are not at their default, so that a release may add new ones
    # Of the named chat templates and the embedding settings. A job file without it is resumed without that check.
    named_templates_digest: str | None = None
    table_digests: list[str] = dataclasses.field(default_factory=list)  # of the last tables that the job wrote
    format_version: int = FORMAT_VERSION  # that of its first run

    @classmethod
    def read_beside(cls, output: Path, start_over: str) -> "Identity":
        path = job_file(output)
        try:
            stored = json.loads(path.read_bytes())
            if (version := stored["format_version"]) <= FORMAT_VERSION:
                stored["settings"] = dict(stored["settings"])
                names = stored.keys() & {field.name for field in dataclasses.fields(cls)}
                return cls(**{name: stored[name] for name in names})
        except FileNotFoundError:
            raise BatchError(
                f"{output} is begun, but has no {path.name} beside it to say which job wrote it; {start_over}"
            ) from None
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise BatchError(f"{path} is damaged or cannot be read ({error!r}); restore it, or {start_over}") from None
        raise BatchError(
            f"{path} has format version {version}, but this release reads up to {FORMAT_VERSION}; upgrade Pallasite"
        )

    def write_beside(self, output: Path) -> None:
        with replacing(job_file(output)) as partial:
            stored = {"format_version": self.format_version, **dataclasses.asdict(self)}
            partial.write_text(json.dumps(stored, indent=2) + "\n")

    def with_max_tokens_raised_to(self, other: "Identity") -> "Identity":
        """Unchanged unless the other's `max_tokens` is larger. Having none is larger than any."""
        ours, theirs = (each.settings.get("max_tokens", math.inf) for each in (self, other))
        if not isinstance(ours, int) or theirs <= ours:
            return self
        settings = self.settings | {"max_tokens": theirs}
        if theirs == math.inf:
            del settings["max_tokens"]
        return dataclasses.replace(self, settings=settings)

    def check_resumes(self, first: "Identity", output: Path, start_over: str) -> None:
        if self.input_digest != first.input_digest:
            problem = f"another input ({first.input}, as it was then)"
        elif self.model_digest != first.model_digest:
            problem = f"another model ({first.model}, as it was then)"
        elif first.named_templates_digest not in (None, self.named_templates_digest):
            problem = f"other chat templates or embedding settings (those of {first.model}, as it was then)"
        elif (first_adapter := first.settings.get("adapter")) != self.settings.get("adapter"):
            problem = "no adapter" if first_adapter is None else "another adapter"
        elif self.settings != first.settings:
            names = sorted({*first.settings, *self.settings})
            changes = ((name, first.settings.get(name, ...), self.settings.get(name, ...)) for name in names)
            listed = "; ".join(
                f"{name} was {_shown(old)}, not {_shown(new)}" for name, old, new in changes if old != new
            )
            problem = f"other settings ({listed})"
            if self.settings == first.with_max_tokens_raised_to(self).settings:
                start_over = f"add --retry-errors to give the failed rows more tokens, {start_over}"
        else:
            return
        raise BatchError(f"{output} belongs to a job with {problem}; use the same to resume it, {start_over}")


def job_file(output: Path) -> Path:
    return output.with_name(output.name + ".job")


def _shown(value: Any) -> str:
    return "the default" if value is ... else json.dumps(value)[:80]
