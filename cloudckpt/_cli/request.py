"""The arguments common to all commands: locations, --config, storage options and --json."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import click

from cloudckpt._cli.output import ExitCode, print_json, print_line
from cloudckpt._config.settings import read_settings
from cloudckpt._config.tuning import Tuning
from cloudckpt._config.uri import get_scheme
from cloudckpt._config.values import coerce_to_text, format_suggestion, format_value
from cloudckpt._repository.log.catalog import Catalog, LogHeads
from cloudckpt._repository.log.discovery import read_existing_heads
from cloudckpt._repository.log.stored_backup import attach_stored_backup
from cloudckpt.stores._registry import normalize_uri

_LOCATION_ARGUMENTS = ("uri", "src", "dst")
_SHORT_TIMEOUTS = Tuning(retry_for=10, request_timeout=20)

type _CommandFunction = Callable[..., ExitCode | None]  # None means success

_WHICH_HELP = "latest, best, final, finite, tag:NAME, a step or an id. Default:"
latest_option = click.option("--checkpoint", metavar="WHICH", default="latest", help=f"{_WHICH_HELP} latest.")
whole_run_option = click.option("--checkpoint", metavar="WHICH", help=f"{_WHICH_HELP} the whole run.")
only_option = click.option(
    "--only",
    metavar="KEY",
    multiple=True,
    help="A key of the state, or a dotted path such as 'model.head.*'.",
)


@dataclass(frozen=True)
class CommandRequest:
    """The parsed arguments of one command invocation.

    The keys of `arguments` and `storage_options` are the lowercase names of the usage line, and "backup".
    """

    arguments: dict[str, str]
    storage_options: dict[str, dict[str, Any]]
    tuning: Tuning | None
    json: bool
    variadic_arguments: Sequence[str] = ()  # the values of a last argument that ends in "..."
    no_backup: bool = False

    def open_catalog(self, location: str = "uri") -> Catalog:
        uris, options = self.arguments, self.storage_options
        backup = uris.get("backup"), options.get("backup")
        return Catalog.open(uris[location], options[location], *backup, self.tuning)

    def attach_backup(self, catalog: Catalog) -> Catalog:
        """Return `catalog` with the backup that its log names, unless --backup or --no-backup was given."""
        return catalog if self.no_backup else attach_stored_backup(catalog)

    def open_existing_run(self, location: str = "uri", *, writes: bool = False) -> tuple[Catalog, LogHeads]:
        """Only a command that `writes` uses the stored backup, so that its outage delays no reader."""
        catalog = self.attach_backup(self.open_catalog(location)) if writes else self.open_catalog(location)
        return catalog, read_existing_heads(catalog)

    def print_result(self, text: str, **fields: object) -> None:
        """Print the line `text`, or with --json the object `fields`."""
        if self.json:
            print_json(fields)
        else:
            print_line(text)


def define_command(
    name: str, usage: str, *, run: str = "uri", quick: bool = False
) -> Callable[[_CommandFunction], click.Command]:
    """Create a command from a function that takes a `CommandRequest` and then its own options.

    `run` names the argument that --config replaces. A `quick` command has shorter timeouts.
    """

    names = usage.lower().split()
    locations = [word for word in names if word in _LOCATION_ARGUMENTS]

    def decorate(function: _CommandFunction) -> click.Command:
        def callback(
            words: Sequence[str], config: str | None, storage_option: Sequence[str], json: bool, **flags: Any
        ) -> ExitCode | None:
            settings = {} if config is None else read_settings(config)
            arguments, variadic = _parse_arguments(names, words, run, settings.get("uri"))
            options: dict[str, dict[str, Any]] = {location: {} for location in locations}
            options[run].update(settings.get("storage_options", {}))
            backup_uri, no_backup = flags.pop("backup"), flags.pop("no_backup")
            if backup_uri is not None and no_backup:
                raise click.UsageError("Pass either --backup or --no-backup.")
            if backup_uri is not None:
                arguments["backup"], options["backup"] = backup_uri, {}
            elif "backup" in settings and not no_backup:
                arguments["backup"] = settings["backup"]
                options["backup"] = dict(settings.get("backup_storage_options", {}))
            for text in storage_option:
                _add_storage_option(text, arguments, options)
            tuning = settings.get("tuning") or (_SHORT_TIMEOUTS if quick else None)
            return function(CommandRequest(arguments, options, tuning, json, variadic, no_backup), **flags)

        command = click.command(name)(function)
        command.callback = callback
        command.params.append(click.Argument(["words"], nargs=-1, metavar=usage))
        location_list = ", ".join([*locations, "backup"])
        command.params += [
            click.Option(["--backup"], metavar="URI", help="The run's backup."),
            click.Option(
                ["--no-backup"], is_flag=True, help="Ignore the backup that the run or its config names."
            ),
            click.Option(["--config"], metavar="FILE", help=f"A training config, in place of {run.upper()}."),
            click.Option(
                ["-o", "--storage-option"],
                metavar="[LOCATION.]KEY=VALUE",
                multiple=True,
                help=f"Such as endpoint_url=URL. For every bucket, or for one LOCATION: {location_list}.",
            ),
            click.Option(["--json"], is_flag=True, help="Print one JSON object."),
        ]
        return command

    return decorate


def _parse_arguments(
    names: list[str], words: Sequence[str], run: str, configured_uri: str | None
) -> tuple[dict[str, str], Sequence[str]]:
    expected = [name for name in names if name != run or configured_uri is None]
    variadic = words[len(expected) - 1 :] if names[-1].endswith("...") else ()
    if len(words) != len(expected) and not variadic:
        usage = " ".join(expected).upper() or "no argument"
        hint = f"; --config FILE can replace {run.upper()}" if configured_uri is None else " beside --config"
        raise click.UsageError(f"Expected {usage}{hint}.")
    parsed = dict(zip(expected, words, strict=False))
    return {**({} if configured_uri is None else {run: configured_uri}), **parsed}, variadic


def _add_storage_option(text: str, arguments: dict[str, str], options: dict[str, dict[str, Any]]) -> None:
    name, equals, value = text.partition("=")
    location, _, key = name.strip().lower().replace("-", "_").rpartition(".")
    if not equals or not key:
        raise click.UsageError("A storage option is KEY=VALUE, such as region=us-east-1.")
    if location and location not in options:
        raise click.UsageError(
            f"This command names no location {format_value(location)}. {format_suggestion(location, options)}"
        )
    uris = {name: arguments[name] for name in options}
    for target in [location] if location else _select_bucket_locations(key, uris):
        options[target][key] = value


def _select_bucket_locations(key: str, uris: dict[str, str]) -> list[str]:
    """Return the locations to which an option without a LOCATION prefix applies."""
    schemes = {
        location: get_scheme(normalize_uri(uri))
        for location, uri in uris.items()
        if not coerce_to_text(uri).strip().lower().startswith(("http://", "https://"))
    }
    buckets = [location for location, scheme in schemes.items() if scheme != "file"]
    if not buckets:
        raise click.UsageError(f"The storage option {key} is for a bucket, and this command names none.")
    if len({schemes[location] for location in buckets}) > 1:
        choices = " or ".join(f"{location}.{key}" for location in buckets)
        raise click.UsageError(f"The buckets are of different kinds. Write {choices}.")
    return buckets
