"""The entry point. It turns every error into a message and an exit status."""

import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import click

from cloudckpt import _errors as errors
from cloudckpt._cli import annotations, check, deletion, diagnostics, listing, status, transfer
from cloudckpt._cli.output import ExitCode, print_diagnostic
from cloudckpt.stores._registry import BUCKET_URI_FORMS

_COMMANDS = [
    *(listing.ls, status.status, listing.show, listing.diff, diagnostics.verify, deletion.prune, deletion.rm),
    *(annotations.tag, annotations.untag, annotations.annotate, listing.watch),
    *(transfer.copy, transfer.export, transfer.import_, diagnostics.doctor, check.check),
]
_EXIT_CODES: dict[type[Exception], ExitCode] = {
    errors.CorruptionError: ExitCode.PROBLEM_FOUND,
    errors.ConfigError: ExitCode.USAGE_ERROR,
    errors.MismatchError: ExitCode.USAGE_ERROR,
    errors.UnsupportedValueError: ExitCode.USAGE_ERROR,
    errors.NotFoundError: ExitCode.NOT_FOUND,
}


class _OrderedGroup(click.Group):
    """Lists the commands in the order given, where click would sort them."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_OrderedGroup,
    help=f"Look after PyTorch training checkpoints in a directory, {BUCKET_URI_FORMS}.",
    commands=_COMMANDS,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    epilog="Exit status: 0 done; 1 corruption or another finding; 2 wrong or refused request; "
    "3 no such run or checkpoint; 4 could not finish; 5 `check` found a job that differs from itself.",
)
@click.version_option(package_name="cloudckpt", message="cloudckpt %(version)s")
def _cli() -> None:
    pass


def main(arguments: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with _configure_process(), _cli.make_context("cloudckpt", arguments or ["--help"]) as context:
            code = int(_cli.invoke(context) or ExitCode.SUCCESS)
            sys.stdout.flush()
            return code
    except click.exceptions.Exit as exit_request:
        return exit_request.exit_code
    except click.UsageError as error:
        command = error.ctx.command_path if error.ctx else "cloudckpt"
        print_diagnostic("error", f"{error.format_message()} See `{command} --help`.")
        return ExitCode.USAGE_ERROR
    except errors.CheckpointError as error:
        print_diagnostic("error", str(error))
        return next((code for cls, code in _EXIT_CODES.items() if isinstance(error, cls)), ExitCode.FAILED)
    except KeyboardInterrupt:
        print_diagnostic("error", "Interrupted. It is safe to run the command again.")
        return ExitCode.INTERRUPTED
    except BrokenPipeError:  # as after `| head`; the flush at exit would raise it again
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return ExitCode.BROKEN_PIPE
    except (OSError, MemoryError) as error:
        cause = str(error) or type(error).__name__  # unlike its repr, an OSError's text names the file
        print_diagnostic(
            "error", f"Cannot go on: {cause}. Check the paths, and this machine's memory and disk."
        )
        return ExitCode.FAILED
    except Exception:  # an uncaught exception would exit with status 1, which means corruption
        for line in [*traceback.format_exc().splitlines(), "This is a bug in cloudckpt. Please report it."]:
            print_diagnostic("error", line)
        return ExitCode.FAILED


class _StderrHandler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        print_diagnostic(record.levelname.lower(), record.getMessage())


@contextmanager
def _configure_process() -> Iterator[None]:
    """Send the library's log to stderr as plain text, and let SIGTERM clean up as Ctrl-C does."""
    log, handler = logging.getLogger("cloudckpt"), _StderrHandler()
    with ExitStack() as stack:
        stack.callback(log.setLevel, log.level)
        stack.callback(setattr, log, "propagate", log.propagate)
        stack.callback(log.removeHandler, handler)
        log.setLevel(logging.INFO if sys.stderr.isatty() else logging.WARNING)
        log.propagate = False
        log.addHandler(handler)
        if threading.current_thread() is threading.main_thread():
            previous = signal.signal(signal.SIGTERM, signal.default_int_handler)
            stack.callback(signal.signal, signal.SIGTERM, previous or signal.SIG_DFL)
        yield
