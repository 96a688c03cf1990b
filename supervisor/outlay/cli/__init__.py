"""The `outlay` command. Each command imports what it needs as it runs, so that --help is quick."""

import atexit
import gc
import os
import re
import sys

import click

from outlay.cli import people, records, report, runs, serve, tenants, usage, worker
from outlay_protocol.errors import OutlayError, UsageError
from outlay_protocol.text import one_line, printable

_A_PASSWORD = re.compile(r"(\w://[^\s/:@\[]*:(?!\d+(?![\w@])|PASSWORD@|PORT\b)|password=)[^\s@]+")


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="outlay")
def outlay() -> None:
    """Run LLM agents under a budget that the bill never passes."""


for _module in (runs, records, report, people, tenants, usage, serve, worker):
    for _command in _module.COMMANDS:
        outlay.add_command(_command)


def main() -> None:
    # The imports make up to 200,000 objects, which the default would scan over and over.
    # Older objects are still looked at often, or a server would keep ended runs for long.
    gc.set_threshold(20_000, 1, 1)
    atexit.register(gc.freeze)  # Or Python would take them all apart before it let the shell go on.
    try:
        code = outlay(standalone_mode=False, prog_name="outlay")
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        code = 2
    except click.ClickException as error:
        code = _fail(error.format_message(), 2)
    except OutlayError as error:
        code = _fail(str(error), 2 if isinstance(error, UsageError) else 1)
    except (KeyboardInterrupt, click.Abort):
        code = 130
    except BrokenPipeError:
        # Python would otherwise fail again, as it flushes stdout on the way out.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        code = 141
    sys.exit(code)


def _fail(message: str, code: int) -> int:
    message = _A_PASSWORD.sub(r"\1***", message)  # A URL may have been given in the wrong place.
    click.echo(f"outlay: {printable(one_line(message, 1_000))}", err=True)
    return code
