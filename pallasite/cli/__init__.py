"""The `pallasite` command. Commands import JAX only once they run, so that `--help` answers at once."""

import sys
import warnings

import typer

from pallasite.cli import batch, bench, compress, doctor, evaluate, export, finetune, generate, plan, serve
from pallasite.cli.flags import with_settings
from pallasite.model.errors import PallasiteError

app = typer.Typer(
    help="A fast LLM inference engine on JAX.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
COMMANDS = generate.generate, generate.chat, serve.serve, batch.batch, bench.bench, plan.plan, compress.compress
for command in (*COMMANDS, finetune.finetune, export.export, doctor.doctor):
    app.command()(with_settings(command))
app.command("eval")(with_settings(evaluate.evaluate))


def main() -> None:
    warnings.formatwarning = lambda message, *where, **more: f"warning: {message}\n"
    try:
        app(prog_name="pallasite")
    except (PallasiteError, FloatingPointError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
