"""A batch job from start to end. Everything that can be refused is refused before the model loads."""

import contextlib
import dataclasses
import os
import time
import warnings
from itertools import chain
from pathlib import Path
from typing import Any

from pallasite.batch import records
from pallasite.batch.errors import BatchError
from pallasite.batch.identity import ANSWER_CHANGING_OPTIONS, START_OVER, Identity, job_file
from pallasite.batch.instructions import Instructions, changed
from pallasite.batch.lines import Lines
from pallasite.batch.output import Output
from pallasite.batch.runner_choice import choose_runner
from pallasite.batch.runners import Answers, JobRunner
from pallasite.batch.source import SUFFIXES, Source, Survey
from pallasite.batch.summary import BatchSummary
from pallasite.llm import LLM
from pallasite.model.errors import OptionError
from pallasite.progress import progress_bar
from pallasite.runtime.options import DEFAULT_MODEL
from pallasite.runtime.sampling_params import SamplingParams

AnyPath = str | os.PathLike[str]


def run_batch(
    input: AnyPath,
    output: AnyPath,
    model: AnyPath | LLM = DEFAULT_MODEL,
    sampling_params: SamplingParams | None = None,
    *,
    format: str | None = None,
    chat: bool = False,
    system: str | None = None,
    served_model_name: str | None = None,
    ray: str | None = None,
    replicas: int | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> BatchSummary:
    """Answer each prompt in the file `input` once, in `output`. The same call resumes. See docs/batch.md."""
    runner = choose_runner(model, options, ray, replicas)
    input_path, output_path = _paths(input, output)
    with contextlib.ExitStack() as files:
        if runner.options.num_processes > 1 and ray is None:  # followers stay in here, and never touch the files
            runner = choose_runner(files.enter_context(runner.open()), {}, None, None)
        source = Source(files.enter_context(contextlib.closing(Lines(input_path))), format)
        survey = source.survey()
        if served_model_name and survey.dialect != "openai":
            raise OptionError(f"served_model_name is for OpenAI batch requests, which {input} lacks; leave it out")
        sampling = SamplingParams() if sampling_params is None else sampling_params
        instructions = Instructions(survey.dialect, sampling, runner.options.seed, chat, system)
        out = files.enter_context(contextlib.closing(Output(output_path)))
        first = _begin_or_resume(out, source, survey, runner, instructions)
        resumed, start = out.records, time.perf_counter()
        tokens = 0, 0
        if resumed < survey.entries:
            names = (served_model_name,) if served_model_name else tuple(dict.fromkeys([first.model, runner.name]))
            instructions = dataclasses.replace(instructions, model_names=names)
            _check_lines(source, survey, names)
            pending = (entry for entry in source if entry.line not in out.done)
            answers = runner.answer(instructions, pending, survey.entries - resumed)
            tokens = _write(answers, out, survey.entries, use_tqdm)
        if out.records != survey.entries:
            raise BatchError(f"{out.path} has {out.records:,} records for {survey.entries:,} prompts; {START_OVER}")
        return BatchSummary(out.records, out.errors, resumed, *tokens, time.perf_counter() - start)


def _paths(input: AnyPath, output: AnyPath) -> tuple[Path, Path]:
    for name, path in (("input", input), ("output", output)):
        if not isinstance(path, str | os.PathLike) or os.fspath(path) in ("", "-"):
            raise OptionError(f"the {name} is {path!r}, but must be a file's path")
    source, target = Path(input).expanduser(), Path(output).expanduser()
    target = target.resolve() if target.is_symlink() else target  # the job file lies beside the real one
    if source.exists() and target.name and any(p.exists() and p.samefile(source) for p in (target, job_file(target))):
        raise BatchError(f"writing {output} would overwrite the input; name another output")
    if SUFFIXES.get(target.suffix.lower()) == "csv":
        warnings.warn(f"{output} gets JSON lines, not a table, whatever its name", stacklevel=3)
    return source, target


def _begin_or_resume(
    out: Output, source: Source, survey: Survey, runner: JobRunner, instructions: Instructions
) -> Identity:
    """Returns the identity that the job's first run gave it."""
    first = None if out.empty else Identity.read_beside(out.path)
    options = {name: value for name, value in changed(runner.options).items() if name in ANSWER_CHANGING_OPTIONS}
    sampling = {"sampling_seed" if name == "seed" else name: value for name, value in instructions.settings.items()}
    identity = Identity(
        input=str(source.path),
        input_digest=survey.digest,
        model=runner.name,
        model_digest=runner.digests.model,
        settings=options | sampling,
        named_templates_digest=runner.digests.named_templates,
    )
    if first is None:
        out.begin(identity)
        return identity
    identity.check_resumes(first, out.path)
    out.recover(survey.last_line)
    if record := out.first_record:  # another job's output may have been copied over this one's
        entry = next(entry for entry in source if entry.line >= records.line_of(record))
        if not records.echo(entry, survey.dialect).items() <= record.items():
            raise BatchError(f"the first record of {out.path} does not answer a line of {source.path}; {START_OVER}")
    return first


def _check_lines(source: Source, survey: Survey, names: tuple[str, ...]) -> None:
    """A corrected input is a new job, so its mistakes are worth knowing before hours are spent."""
    if survey.dialect == "openai":
        asked = (body.get("model") for entry in source if isinstance(body := entry.fields.get("body"), dict))
        if (model := next(asked, None)) and not any(not each or each in names for each in chain([model], asked)):
            raise BatchError(
                f"the requests in {source.path} ask for the model {model!r}, but this job runs {names[-1]!r}; choose "
                "that model with --model, or let this one answer for it with --served-model-name"
            )
    if entry := survey.first_unreadable:
        counts = f"{survey.unreadable:,} of {survey.entries:,} lines cannot be read, and get error records"
        warnings.warn(f"{counts}. Line {entry.line:,}: {entry.problem}", stacklevel=3)


def _write(answers: Answers, out: Output, total: int, shown: bool) -> tuple[int, int]:
    """Returns the counts of tokens read and generated."""
    read, generated = 0, 0
    with contextlib.closing(answers), progress_bar("Answering", shown) as show:
        next(answers)  # the model is loaded, or Ray has started
        start = time.perf_counter()
        show(out.records, total)
        for finished, unfinished_tokens in answers:
            for record in out.append(finished):
                read, generated = read + record.input_tokens, generated + record.generated_tokens
            rate = (generated + unfinished_tokens) / (time.perf_counter() - start)
            show(out.records, total, f"{rate:,.0f} tokens/s" + f", {out.errors:,} failed" * bool(out.errors))
    out.sync()
    out.check_untouched()
    return read, generated
