"""Where a job keeps its state, and what must hold before it goes on from there."""

import os
import warnings
from dataclasses import dataclass
from pathlib import Path

from pallasite.batch import records
from pallasite.batch.errors import BatchError
from pallasite.batch.identity import Identity, job_file
from pallasite.batch.output import Output
from pallasite.batch.source import Source
from pallasite.batch.survey import Survey
from pallasite.batch.table_output import check_not_edited

TABLE_SUFFIXES = (".csv", ".tsv", ".tab", ".parquet")
MISLEADING_SUFFIXES = (*TABLE_SUFFIXES, ".xlsx", ".xls", ".gz")


@dataclass(frozen=True)
class JobFiles:
    output: Path
    records: Path  # the output itself, unless that is a table

    @classmethod
    def of(cls, output: Path, input: Path | None) -> "JobFiles":
        output = output.resolve() if output.is_symlink() else output  # the other files lie beside the real one
        if output.exists() and not output.is_file():
            raise BatchError(f"{output} is not a regular file; a job resumes from its output, so name one")
        is_table = output.suffix.lower() in TABLE_SUFFIXES and not _was_begun_in_version_1(output)
        files = cls(output, output.with_name(output.name + ".records") if is_table else output)
        written = files.output, files.records, job_file(output)
        if input and os.path.exists(input) and any(each.exists() and each.samefile(input) for each in written):
            raise BatchError(f"writing {output} would overwrite the input; name another output")
        if is_table and _has_content(output) and not job_file(output).exists():
            raise BatchError(f"{output} exists, and no job wrote it; name another output, or delete this one")
        if not is_table and output.suffix.lower() in MISLEADING_SUFFIXES:
            warnings.warn(f"{output} gets plain JSON lines, whatever its name", stacklevel=3)
        return files

    @property
    def is_table(self) -> bool:
        return self.records != self.output

    @property
    def start_over(self) -> str:
        doomed = f"this one and {self.records.name}" if self.is_table else "this one"
        return f"name another output, or delete {doomed} to start over"

    def begin_or_resume(
        self, out: Output, identity: Identity, source: Source, survey: Survey, may_raise_max_tokens: bool
    ) -> Identity:
        """Returns the identity that the job has from now on, with the names of its first run."""
        if not _has_content(self.output) and out.empty:
            self._store(identity)
            return identity
        stored = Identity.read_beside(self.output, self.start_over)
        first = stored.with_max_tokens_raised_to(identity) if may_raise_max_tokens else stored
        identity.check_resumes(first, self.output, self.start_over)
        if self.is_table:
            check_not_edited(self.output, first)
        out.recover(survey.last_line)
        if record := out.first_record:  # another job's output may have been copied over this one's
            entry = next(entry for entry in source if entry.line >= records.line_of(record))
            if not records.echo(entry, survey.dialect).items() <= record.items():
                problem = f"the first record of {out.path} does not answer a line of {source.name}"
                raise BatchError(f"{problem}; {self.start_over}")
        if first != stored:
            self._store(first)
        return first

    def _store(self, identity: Identity) -> None:
        try:
            identity.write_beside(self.output)
        except OSError as error:
            raise BatchError(
                f"{job_file(self.output)} cannot be written ({error.strerror}); make room on its disk"
            ) from None


def _has_content(path: Path) -> bool:
    return path.exists() and path.stat().st_size > 0


def _was_begun_in_version_1(output: Path) -> bool:
    """Such a job wrote JSON lines into an output of any name, and goes on doing so."""
    try:
        return _has_content(output) and Identity.read_beside(output, "").format_version == 1
    except BatchError:  # it is reported once the job's files are locked
        return False
