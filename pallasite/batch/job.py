"""A batch job from start to end. Everything that can be refused is refused before the model loads."""

import collections
import contextlib
import dataclasses
import os
import reprlib
import time
import warnings
from collections.abc import Mapping, Sequence
from itertools import chain, islice, takewhile
from pathlib import Path
from typing import Any

from pallasite.batch.answer_shape import answer_columns, shaped
from pallasite.batch.errors import BatchError
from pallasite.batch.identity import ANSWER_CHANGING_OPTIONS, Identity
from pallasite.batch.instructions import Instructions, changed
from pallasite.batch.job_files import JobFiles
from pallasite.batch.output import Output
from pallasite.batch.prompt_template import PromptTemplate
from pallasite.batch.runner_choice import choose_runner, with_adapter
from pallasite.batch.runners import Answers, BorrowedRunner, JobRunner
from pallasite.batch.source import Source, open_source
from pallasite.batch.summary import BatchSummary
from pallasite.batch.survey import MAX_COLUMNS, Survey, survey_of
from pallasite.batch.table_output import write_table
from pallasite.batch.table_rows import TableRows
from pallasite.llm import LLM
from pallasite.model.errors import OptionError
from pallasite.progress import progress_bar
from pallasite.runtime.config.declared import is_whole
from pallasite.runtime.config.lora_request import LoRARequest
from pallasite.runtime.config.options import DEFAULT_MODEL
from pallasite.runtime.config.sampling_params import SamplingParams
from pallasite.runtime.requests.adapters import AdapterChoice

AnyPath = str | os.PathLike[str]


def run_batch(
    input: AnyPath | Sequence[Mapping[str, Any] | str],
    output: AnyPath,
    model: AnyPath | LLM = DEFAULT_MODEL,
    sampling_params: SamplingParams | None = None,
    *,
    format: str | None = None,
    template: AnyPath | None = None,
    json_schema: Any = None,
    choices: Sequence[str] | None = None,
    chat: bool = False,
    system: str | None = None,
    lora_request: AdapterChoice = None,
    limit: int | None = None,
    retry_errors: bool = False,
    served_model_name: str | None = None,
    ray: str | None = None,
    replicas: int | None = None,
    use_tqdm: bool = True,
    **options: Any,
) -> BatchSummary:
    """Answer each row of `input`, a file or a list, once in `output`. The same call resumes. See docs/batch.md."""
    runner = choose_runner(model, options, ray, replicas)
    if limit is not None and not (is_whole(limit) and limit >= 1):
        raise OptionError(f"limit is {limit!r}, but must be a whole number of at least 1")
    if not isinstance(sampling_params, SamplingParams | None):
        raise OptionError(f"sampling_params is {reprlib.repr(sampling_params)}, but must be one SamplingParams")
    sampling = shaped(sampling_params or SamplingParams(), json_schema, choices)
    prompt_template = None if template is None else PromptTemplate.read(template)
    rows = input if isinstance(input, list | tuple) else _path(input, "input", "a file's path or a list of dicts")
    files = JobFiles.of(_path(output, "output", "a file's path"), rows if isinstance(rows, Path) else None)
    fields = answer_columns(sampling.structured_outputs) if files.is_table else {}
    runner, adapter = with_adapter(runner, lora_request)

    with contextlib.ExitStack() as stack:
        if runner.options.num_processes > 1 and ray is None:  # followers stay in here, and never touch the files
            runner = BorrowedRunner(runner.name, runner.options, stack.enter_context(runner.open()))
        source = stack.enter_context(open_source(rows, format, prompt_template))
        survey = survey_of(source)
        _check_input_suits(source, survey, files, served_model_name)
        instructions = Instructions(survey.dialect, sampling, runner.options.seed, chat, system, adapter=adapter)
        out = stack.enter_context(contextlib.closing(Output(files.records, files.start_over)))
        identity = _identity(source, survey, runner, instructions)
        identity = files.begin_or_resume(out, identity, source, survey, may_raise_max_tokens=retry_errors)
        adapter_names = [lora_request.lora_name] if isinstance(lora_request, LoRARequest) else []
        own_names = tuple(dict.fromkeys([*adapter_names, identity.model, runner.name]))
        names = (served_model_name,) if served_model_name else own_names
        instructions = dataclasses.replace(instructions, model_names=names)

        wanted = min(limit or survey.entries, survey.entries)
        last_line = survey.last_line if wanted == survey.entries else next(islice(source, wanted - 1, None)).line
        if retry_errors:
            out.forget_errors(last_line)
        resumed, start = out.records, time.perf_counter()
        tokens = collections.Counter[str]()
        if missing := wanted - out.done.count_up_to(last_line):
            _check_lines(source, survey, names)
            entries = takewhile(lambda entry: entry.line <= last_line, source)
            answers = runner.answer(instructions, (entry for entry in entries if entry.line not in out.done), missing)
            tokens = _write(answers, out, resumed + missing, use_tqdm)
        if (found := out.done.count_up_to(last_line)) != wanted:
            raise BatchError(f"{out.path} has {found:,} records for {wanted:,} prompts; {files.start_over}")
        if files.is_table:
            with TableRows.of(source, survey.columns, fields, out.stored_records()) as table:
                write_table(files.output, table, identity)
        return BatchSummary(
            num_records=out.records,
            num_errors=out.errors,
            num_resumed=resumed,
            num_input_tokens=tokens["read"],
            num_generated_tokens=tokens["generated"],
            seconds=time.perf_counter() - start,
            num_cut_off=out.cut_off,
            num_remaining=survey.entries - out.records,
        )


def _path(given: Any, name: str, expected: str) -> Path:
    if not isinstance(given, str | os.PathLike) or os.fspath(given) in ("", "-"):
        advice = '; for a data frame, give .to_dict("records")' if hasattr(given, "to_dict") else ""
        raise OptionError(f"the {name} is {reprlib.repr(given)}, but must be {expected}{advice}")
    return Path(given).expanduser()


def _check_input_suits(source: Source, survey: Survey, files: JobFiles, served_model_name: str | None) -> None:
    if served_model_name and survey.dialect != "openai":
        raise OptionError(f"served_model_name is for OpenAI batch requests, which {source.name} lacks; leave it out")
    if files.is_table and len(survey.columns) > MAX_COLUMNS:
        raise BatchError(f"{source.name} has over {MAX_COLUMNS:,} columns, too many for a table; name a .jsonl output")


def _identity(source: Source, survey: Survey, runner: JobRunner, instructions: Instructions) -> Identity:
    options = {name: value for name, value in changed(runner.options).items() if name in ANSWER_CHANGING_OPTIONS}
    sampling = {"sampling_seed" if name == "seed" else name: value for name, value in instructions.settings.items()}
    template = {"template": source.template.source} if source.template else {}
    adapter = {"adapter": instructions.adapter.digest} if instructions.adapter else {}
    return Identity(
        input=source.name,
        input_digest=survey.digest,
        model=runner.name,
        model_digest=runner.digests.model,
        settings=options | sampling | template | adapter,
        named_templates_digest=runner.digests.named_templates,
    )


def _check_lines(source: Source, survey: Survey, names: tuple[str, ...]) -> None:
    """A corrected input is a new job, so its mistakes are worth knowing before hours are spent."""
    if survey.dialect == "openai":
        asked = (body.get("model") for entry in source if isinstance(body := entry.fields.get("body"), dict))
        if (model := next(asked, None)) and not any(not each or each in names for each in chain([model], asked)):
            raise BatchError(
                f"the requests in {source.name} ask for the model {model!r}, but this job runs {names[-1]!r}; choose "
                "that model with --model, or let this one answer for it with --served-model-name"
            )
    if entry := survey.first_unreadable:
        counts = f"{survey.unreadable:,} of {survey.entries:,} lines cannot be read, and get error records"
        warnings.warn(f"{counts}. Line {entry.line:,}: {entry.problem}", stacklevel=3)


def _write(answers: Answers, out: Output, total: int, shown: bool) -> collections.Counter[str]:
    """Returns the counts of tokens "read" and "generated"."""
    tokens = collections.Counter[str]()
    with contextlib.closing(answers), progress_bar("Answering", shown) as show:
        next(answers)  # the model is loaded, or Ray has started
        start = time.perf_counter()
        show(out.records, total)
        for finished, unfinished_tokens in answers:
            for record in out.append(finished):
                tokens.update(read=record.input_tokens, generated=record.generated_tokens)
            rate = (tokens["generated"] + unfinished_tokens) / (time.perf_counter() - start)
            show(out.records, total, f"{rate:,.0f} tokens/s" + f", {out.errors:,} failed" * bool(out.errors))
    out.sync()
    out.check_untouched()
    return tokens
