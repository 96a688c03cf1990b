"""The commands that do work: run, resume and demo."""

from typing import Any

import click

from outlay.cli import nats, options


@click.command()
@click.argument("task")
@options.limits
@options.defaults
@options.models
@options.settings("workspace")
@options.work
@click.option("--no-plan", is_flag=True, default=None, help="Give it all to one worker.")
@click.option("--plan", metavar="FILE", help="Run this plan (JSON or YAML), with no planner.")
@options.settings("planning")
@click.option("--tenant", metavar="NAME", help="Whose cap it counts against.")
@nats.supervising
@options.as_json
def run(**flags: Any) -> int:
    """Plan TASK, work on it within the budget, and print the answer."""
    from outlay.cli import driver
    from outlay.cli.config import with_defaults

    if flags["no_plan"] and flags["plan"]:
        raise click.UsageError("--plan and --no-plan can't both be given.")
    return driver.run(with_defaults(flags, run))


@click.command()
@click.argument("run_id", metavar="RUN")
@options.limits
@options.models
@options.work
@nats.supervising
@options.as_json
def resume(**flags: Any) -> int:
    """Carry on with RUN, with its saved settings. Limits that you give are new totals."""
    from outlay.cli import driver
    from outlay.cli.config import with_standing_rules

    return driver.resume(with_standing_rules(flags, run))


@click.command()
@options.as_json
def demo(as_json: bool) -> int:
    """Watch a run with a scripted model. It needs no key and costs nothing."""
    from outlay.cli import driver

    return driver.demo(as_json)


COMMANDS = [run, resume, demo]
