"""The commands that do work: run, exec, resume and demo, and the secret of their --notify."""

from typing import Any

import click

from outlay.cli import nats, options
from outlay.cli.records import run_argument


@click.command()
@click.argument("task")
@options.limits
@options.defaults
@options.models
@options.settings("workspace")
@options.work
@click.option("--no-plan", is_flag=True, default=None, help="Give it all to one worker.")
@click.option("--plan", metavar="FILE", help="Run this plan (JSON or YAML), with no planner.")
@click.option("--planner", is_flag=True, default=None, help="Plan a follow-up too.")
@options.settings("planning")
@click.option("--follows", metavar="RUN", help="Carry on that run's conversation.")
@click.option("--attach", metavar="FILE", multiple=True, help="Show it a picture, PDF or text.")
@click.option("--tenant", metavar="NAME", help="Whose cap it counts against.")
@options.journal
@options.notify
@nats.supervising
@options.as_json
def run(**flags: Any) -> int:
    """Plan TASK, work on it within the budget, and print the answer.

    Piped text is added to TASK, or is the task if TASK is -.
    """
    from outlay.cli import driver, streams
    from outlay.cli.config import with_defaults

    if sum(bool(flags[name]) for name in ("plan", "no_plan", "planner")) > 1:
        raise click.UsageError("Give only one of --plan, --no-plan and --planner.")
    with streams.stderr_that_may_close():
        return driver.run(with_defaults(flags, run))


@click.command()
@run_argument
@options.limits
@options.models
@options.work
@options.journal
@options.notify
@nats.supervising
@options.as_json
def resume(**flags: Any) -> int:
    """Carry on with RUN, with its saved settings. Limits that you give are new totals."""
    from outlay.cli import driver, streams
    from outlay.cli.config import with_standing_rules

    with streams.stderr_that_may_close():
        return driver.resume(with_standing_rules(flags, run))


@click.command("exec", context_settings={"allow_interspersed_args": False})
@click.argument("command", nargs=-1, required=True)
@options.limits
@options.defaults
@options.price
@click.option("--tenant", metavar="NAME", help="Whose cap it counts against.")
@options.journal
@options.notify
@nats.supervising
def exec_(**flags: Any) -> int:
    """Run COMMAND, with its calls of the Messages API held to the budget.

    For example: outlay exec --usd 5 -- claude -p "fix the failing tests"
    """
    from outlay.cli import execution, streams
    from outlay.cli.config import with_defaults

    with streams.stderr_that_may_close():
        return execution.execute(with_defaults(flags, run))


@click.command()
@options.as_json
def demo(as_json: bool) -> int:
    """Watch a run with a scripted model. It needs no key and costs nothing."""
    from outlay.cli import driver

    return driver.demo(as_json)


@click.command("notify-secret")
def notify_secret() -> None:
    """Print the secret with which a receiver can check what --notify posts."""
    from outlay.notifications.signing import Signer

    click.echo(Signer().secret)


COMMANDS = [run, exec_, resume, demo, notify_secret]
