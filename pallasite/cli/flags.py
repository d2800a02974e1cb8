"""Command-line flags made from the settings' own declarations, so that every command has the same ones."""

import dataclasses
import functools
import inspect
import typing
import warnings
from collections.abc import Callable
from typing import Annotated, Any

import typer

from pallasite.model.errors import OptionError

SCHEDULING_OPTIONS = (
    *("max_num_seqs", "kv_cache_memory_bytes", "enable_prefix_caching", "seed", "speculative_config"),
    *("tensor_parallel_size", "pipeline_parallel_size", "coordinator_address", "num_processes", "process_id"),
)
# --help lists these with the command's own flags, and the other settings in panels below.
COMMON = {
    *("max_tokens", "temperature", "seed", "quantization", "max_model_len", "tensor_parallel_size"),
    *("workload", "concurrency", "rate", "num_requests"),
}
PANELS = {"SamplingParams": "More on sampling", "BenchSettings": "More on the benchmark"}
ENGINE_PANEL = "More on the engine"

ModelArgument = Annotated[str, typer.Argument(help="A hub id or a folder.")]
AdapterFlag = Annotated[str | None, typer.Option(help="Answer with this LoRA adapter: a folder or a hub id.")]


class Only:
    """In `Annotated[EngineOptions, Only("dtype")]`: the settings that a command uses. It offers no others.

    Scripts may still pass the `retired` ones, which the first release took and ignored. They get a warning.
    """

    def __init__(self, *names: str, retired: tuple[str, ...] = ()) -> None:
        self.names = names
        self.retired = retired


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Give a command a flag for each field of its settings, such as `EngineOptions`, and its model in both ways."""
    parameters = dict(inspect.signature(command).parameters)
    groups = {name: group for name, each in parameters.items() if (group := _SettingsGroup.of(each.annotation))}
    model = _ModelParameter(parameters.pop("model"), parameters)

    @functools.wraps(command)
    def run(**values: Any) -> None:
        for name, group in groups.items():
            values[name] = group.take_settings(values)
        model.resolve(values)
        command(**values)

    own = [each for name, each in parameters.items() if name not in groups and each is not model.other_argument]
    flags = [flag for group in groups.values() for flag in group.flags()]
    expanded = [each.replace(kind=inspect.Parameter.KEYWORD_ONLY) for each in (*model.parameters(), *own, *flags)]
    run.__signature__ = inspect.Signature(expanded)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in expanded}
    return run


@dataclasses.dataclass(frozen=True)
class _SettingsGroup:
    settings: Any  # a dataclass
    fields: list[dataclasses.Field[Any]]  # those that become flags
    retired: list[dataclasses.Field[Any]]

    @classmethod
    def of(cls, annotation: Any) -> "_SettingsGroup | None":
        settings, *extras = typing.get_args(annotation) if typing.get_origin(annotation) is Annotated else [annotation]
        if not dataclasses.is_dataclass(settings):
            return None
        fields = [field for field in dataclasses.fields(settings) if field.metadata["flag"]]
        used = [field for field in fields if all(field.name in only.names for only in extras)]
        retired = [field for field in fields if any(field.name in only.retired for only in extras)]
        return cls(settings, used, retired)

    def flags(self) -> list[inspect.Parameter]:
        panel = PANELS.get(self.settings.__name__, ENGINE_PANEL)
        shown = [_flag(field, None if field.name in COMMON else panel) for field in self.fields]
        return shown + [_flag(field, panel, hidden=True) for field in self.retired]

    def take_settings(self, values: dict[str, Any]) -> Any:
        """Removes its flags from `values`."""
        for field in self.retired:
            if values.pop(field.name) != field.default:
                warnings.warn(f"--{field.name.replace('_', '-')} does not apply to this command", stacklevel=1)
        return self.settings(**{field.name: values.pop(field.name) for field in self.fields})


class _ModelParameter:
    """A command's `model`, as an argument and as --model. Beside another argument, it is the first of two."""

    def __init__(self, model: inspect.Parameter, others: dict[str, inspect.Parameter]) -> None:
        self._default, self._help = model.default, _declaration(model).help
        arguments = (each for each in others.values() if isinstance(_declaration(each), typer.models.ArgumentInfo))
        self.other_argument = next(arguments, None)

    def parameters(self) -> list[inspect.Parameter]:
        help = self._help + (f" Default: {self._default}." if isinstance(self._default, str) else "")
        declared = {"first_argument": typer.Argument(metavar="MODEL", help=help)}
        if other := self.other_argument:
            other_help = f"{_declaration(other).help} Required."
            declared[other.name] = typer.Argument(metavar=other.name.upper(), help=other_help)
        declared["model"] = typer.Option("--model", "-m", help="The model, as a flag.")
        return [_parameter(name, Annotated[str | None, each], None) for name, each in declared.items()]

    def resolve(self, values: dict[str, Any]) -> None:
        """Puts the command's own parameters in the place of those above."""
        argument, flag = values.pop("first_argument"), values["model"]
        if other := self.other_argument:
            if argument is None:
                raise OptionError(f"the {other.name} is missing; give it as an argument")
            if values[other.name] is None:
                argument, values[other.name] = None, argument
            values[other.name] = typing.get_args(other.annotation)[0](values[other.name])
        if argument is not None and flag is not None:
            advice = f"name one, and give one {other.name}, in quotes if it has spaces" if other else "name one"
            raise OptionError(f"there are two models, {argument} and {flag}; {advice}")
        values["model"] = next((name for name in (argument, flag) if name is not None), self._default)
        if values["model"] is inspect.Parameter.empty:
            raise OptionError("the model is missing; name it as an argument, or with --model")


def _declaration(parameter: inspect.Parameter) -> Any:
    """The `typer.Argument` or `typer.Option` in its annotation."""
    return getattr(parameter.annotation, "__metadata__", [None])[0]


def _flag(field: dataclasses.Field[Any], panel: str | None, hidden: bool = False) -> inspect.Parameter:
    rule, help = field.metadata["rule"], field.metadata["help"]
    if rule.description.startswith("one of"):
        help += f" {rule.description.capitalize()}."
    option = typer.Option(help=help, rich_help_panel=panel, show_default=field.default is not None, hidden=hidden)
    return _parameter(field.name, Annotated[rule.kind | None, option], field.default)


def _parameter(name: str, annotation: Any, default: Any = inspect.Parameter.empty) -> inspect.Parameter:
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=default, annotation=annotation)
