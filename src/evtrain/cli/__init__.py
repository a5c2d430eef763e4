"""The command line. Commands import what they need, so that `--help` is quick."""

import typer

from evtrain.cli import jobs, reports, watching

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def main() -> None:
    """An event-driven PyTorch trainer."""


app.command(cls=jobs.FitCommand)(jobs.fit)
for command in (
    *(jobs.validate, jobs.test, jobs.config, jobs.demo),
    *(watching.watch, watching.send, watching.serve),
    *(reports.runs, reports.inspect),
):
    app.command()(command)
