"""`cloudckpt copy`, `import` and `export`, which move checkpoints into and out of a run."""

from collections.abc import Sequence
from typing import Any

import click

from cloudckpt._cli.output import ExitCode, checkpoint_to_json, print_diagnostic, print_table
from cloudckpt._cli.request import (
    CommandRequest,
    define_command,
    latest_option,
    only_option,
    whole_run_option,
)
from cloudckpt._config.values import format_count, format_size
from cloudckpt._format.records import Checkpoint
from cloudckpt._repository.log.catalog import Catalog, parse_checkpoint_selector
from cloudckpt._repository.log.location import Location
from cloudckpt._repository.maintenance.copy import copy_run
from cloudckpt._repository.transfer.reader import CheckpointReader
from cloudckpt._tools.export.exporter import CheckpointExporter
from cloudckpt.stores._registry import normalize_uri

_force_option = click.option(
    "--force", is_flag=True, help="Write to a run that a trainer has written to, which stops its job."
)


@define_command("copy", "SRC DST", run="src")
@whole_run_option
@_force_option
def copy(request: CommandRequest, checkpoint: str | None, force: bool) -> ExitCode:
    """Copy a run, or one checkpoint, to another location.

    Only what is newer than the latest in DST is written, so an interrupted copy can be run again.
    """
    which = None if checkpoint is None else parse_checkpoint_selector(checkpoint)
    destination = Location.open(request.arguments["dst"], request.storage_options["dst"], request.tuning)
    source = request.open_existing_run("src", writes=True)[0]
    result = copy_run(source, request.attach_backup(Catalog(destination)), which, force=force)
    written = [(summary.id, summary.to_checkpoint()) for summary in result.written]
    failed = [(summary.id, cause) for summary, cause in result.failed]
    return _print_result(request, destination.uri, written, [item.id for item in result.skipped], failed)


@define_command("import", "SRC URI")
@_force_option
@click.option("--trust-pickle", is_flag=True, help="Let PyTorch files run the code that they name.")
def import_(request: CommandRequest, force: bool, trust_pickle: bool) -> ExitCode:
    """Import PyTorch, safetensors, Torch7 or ocaml-torch files.

    SRC is a file, a directory, a bucket prefix or an http(s) URL. It is never changed. A directory of
    torch.distributed.checkpoint or of the Transformers Trainer is one checkpoint, and SRC may hold several.
    """
    from cloudckpt._tools.importers.importer import import_checkpoints

    result = import_checkpoints(
        request.arguments["src"],
        request.attach_backup(request.open_catalog()),
        source_storage_options=request.storage_options["src"],
        force=force,
        trust_pickle=trust_pickle,
        tuning=request.tuning,
    )
    written = [(item.file, item.checkpoint) for item in result.imported]
    uri = normalize_uri(request.arguments["uri"])
    return _print_result(request, uri, written, result.skipped, result.failed)


def _print_result(
    request: CommandRequest,
    uri: str,
    written: Sequence[tuple[str, Checkpoint]],
    skipped: Sequence[str],
    failed: Sequence[tuple[str, str]],
) -> ExitCode:
    """Each item is identified by its source: a checkpoint id or a file name."""
    rows = [[name, str(c.step), format_size(c.size), format_size(c.uploaded_bytes)] for name, c in written]
    if rows and not request.json:
        print_table(["SOURCE", "STEP", "SIZE", "NEW"], rows, right=["STEP", "SIZE", "NEW"])
    text = f"Wrote {format_count(len(written), 'checkpoint')} to {uri}"
    text += f"; skipped {len(skipped)} not newer than its latest" if skipped else ""
    request.print_result(
        f"{text}; {len(failed)} failed." if failed else f"{text}.",
        written=[{"source": source, **checkpoint_to_json(new)} for source, new in written],
        skipped=[{"source": source} for source in skipped],
        failed=[{"source": source, "cause": cause} for source, cause in failed],
    )
    for source, cause in failed:
        print_diagnostic("error", f"{source}: {cause}")
    return ExitCode.PROBLEM_FOUND if failed else ExitCode.SUCCESS


@define_command("export", "URI OUT")
@latest_option
@only_option
@click.option(
    "--dtype", type=click.Choice(["float32", "bfloat16", "float16"]), help="Cast floating-point tensors."
)
@click.option(
    "--weights-only", is_flag=True, help="Leave out of a directory or a .ckpt file what only training needs."
)
@click.option("--force", is_flag=True, help="Replace OUT if it exists, or the files of the same name in it.")
def export(request: CommandRequest, checkpoint: str, **options: Any) -> None:
    """Write a checkpoint as a .pt, .safetensors or Lightning .ckpt file, or its stored directory to OUT/.

    With one --only, the file holds that key's value alone, such as a model's state dict.
    """
    exporter = CheckpointExporter(request.arguments["out"], read_lightning=_read_lightning, **options)
    selector = parse_checkpoint_selector(checkpoint)
    summary, size = exporter.export_checkpoint(request.open_existing_run()[0], selector)
    text = f"Wrote {summary} to {exporter.path} ({format_size(size)})."
    request.print_result(text, checkpoint=summary, file=str(exporter.path), size=size)


def _read_lightning(reader: CheckpointReader, weights_only: bool) -> dict[str, Any]:
    """Passed to the exporter, whose layer may not import the integrations."""
    from cloudckpt.integrations._lightning.ckpt_files import export_checkpoint

    return export_checkpoint(reader, weights_only)
