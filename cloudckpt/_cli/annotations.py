"""`cloudckpt tag`, `untag` and `annotate`."""

import click

from cloudckpt._cli.output import format_metrics
from cloudckpt._cli.request import CommandRequest, define_command
from cloudckpt._format.annotations import parse_tag_name
from cloudckpt._format.records import parse_metrics
from cloudckpt._repository.log.catalog import parse_checkpoint_selector
from cloudckpt._repository.maintenance import tagging


@define_command("tag", "URI WHICH NAME")
@click.option("--move", is_flag=True, help="Take the name from the checkpoint that bears it.")
def tag(request: CommandRequest, move: bool) -> None:
    """Keep a checkpoint, and name it tag:NAME. Safe beside a live job.

    WHICH is latest, best, final, finite, tag:NAME, a step or an id.
    """
    which = parse_checkpoint_selector(request.arguments["which"])
    name = parse_tag_name(request.arguments["name"])
    summary = tagging.add_tag(*request.open_existing_run(writes=True), which, name, move=move)
    request.print_result(f"Tagged {summary} as {name}.", checkpoint=summary)


@define_command("untag", "URI NAME")
def untag(request: CommandRequest) -> None:
    """Remove a tag, and leave its checkpoint to retention."""
    name = parse_tag_name(request.arguments["name"])
    summary = tagging.remove_tag(*request.open_existing_run(writes=True), name)
    request.print_result(f"Removed the tag {name} from {summary}.", checkpoint=summary)


@define_command("annotate", "URI WHICH METRIC=VALUE...")
def annotate(request: CommandRequest) -> None:
    """Add metrics to a checkpoint. Safe beside a live job.

    They count for best and for retention. WHICH is latest, best, final, finite, tag:NAME, a step or an id.
    """
    which = parse_checkpoint_selector(request.arguments["which"])
    metrics = {}
    for argument in request.variadic_arguments:
        name, _, value = argument.rpartition("=")
        try:
            metrics[name] = float(value if name else "")
        except ValueError:
            raise click.UsageError(f"{argument!r} is not METRIC=NUMBER, such as val_loss=0.25.") from None
    parsed = parse_metrics(metrics)
    summary = tagging.add_late_metrics(*request.open_existing_run(writes=True), which, parsed)
    request.print_result(f"Checkpoint {summary} now has {format_metrics(summary)}.", checkpoint=summary)
