"""The arguments of `Checkpointer`, from a mapping, a Namespace or a YAML, TOML or JSON file."""

import argparse
import json
import os
import re
import tomllib
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import fields
from itertools import dropwhile, takewhile
from pathlib import Path
from typing import Any

from cloudckpt._config.tuning import Tuning
from cloudckpt._config.values import format_suggestion, validate_keys
from cloudckpt._errors import ConfigError, truncate_middle

type Config = Mapping[str, Any] | argparse.Namespace | str | os.PathLike[str]

_SECTION = "checkpoint"
_MAPPING_KEYS = ("storage_options", "backup_storage_options", "init_from_storage_options", "tuning")
_SETTING_KEYS = (
    *("uri", "backup", "resume", "init_from", "every", "keep_last", "keep_best", "keep_every", "keep_within"),
    *("best_metric", "best_mode", "distributed", "metadata", *_MAPPING_KEYS),
    *("backup_every", "time_limit", "preemption_signals"),
)
# Scripts have keys of their own with these names.
_GENERIC_KEYS = {"uri", "resume", "init_from", "distributed", "metadata", "tuning", "time_limit"}
_ENVIRONMENT_VARIABLES = {"uri": "CLOUDCKPT_URI", "backup": "CLOUDCKPT_BACKUP"}

_MAX_BYTES = 1 << 20
_MAX_YAML_NODES = 100_000  # PyYAML is slow for each node, and a MiB can hold a million
_MAX_YAML_BRACKETS = 32  # PyYAML scans all open brackets for each token
_MAX_MERGED_KEYS = 1_000_000
_MAX_KEY_COMPONENTS = 64  # tomllib's time and memory are quadratic in the components of a dotted key
_MAX_KEY_DOTS = 100_000  # in the whole file, since many keys just below that limit are slow too
_TOML_WORD = r"""(?:[\w-]+|'[^'\n]*'|"(?:[^"\\\n]|\\.)*")"""
_LONG_TOML_KEY = rf"(?m)(?:^|[\[{{,])(?:[ \t]*{_TOML_WORD}[ \t]*\.){{{_MAX_KEY_COMPONENTS}}}"
_DOTTED = rf"(?:[ \t]*{_TOML_WORD}[ \t]*\.)+[ \t]*{_TOML_WORD}[ \t]*"
_DOTTED_TOML_KEY = rf"(?m)(?:^|[{{,]){_DOTTED}=|^[ \t]*\[\[?{_DOTTED}\]"
_SEPARATE_FILE_ADVICE = "Put the checkpoint settings in a file of their own, or pass them as a dict."
# Causes of a parse error that are invisible in an editor, and that the parsers do not report.
_INVISIBLE_CHARACTER_HINTS = {
    rb"\xc2\xa0": "Look for a no-break space, which pasting leaves behind.",
    rb"\A[^\r\n]*\r[^\n]*\Z": "Its lines end in CR alone. Save it with LF or CRLF.",
}


class IntegerText(str):
    """The source text of a YAML integer.

    YAML 1.1 parses 010 as 8 and 1:30 as 90, and an id may be all digits, so each setting parses the text
    itself.
    """


class YamlTag:
    """A placeholder for a value with an application-specific tag, such as `!include`."""


def read_settings(config: Config) -> dict[str, Any]:
    """Return the keyword arguments that `config` sets. `Checkpointer` validates their values."""
    if isinstance(config, str | os.PathLike):
        path = Path(os.path.expanduser(os.fspath(config).strip()))
        try:
            return _extract_settings(_parse_file(path))
        except ConfigError as error:
            raise ConfigError(f"In {path}: {error}") from None
    return _extract_settings(config)


def _extract_settings(config: object) -> dict[str, Any]:
    entries = _normalize_mapping("The config", config)
    section = entries.get(_SECTION)
    if isinstance(config, argparse.Namespace) and not isinstance(section, Mapping | argparse.Namespace):
        # Other flags belong to the script. That includes --checkpoint, which often names a model,
        # --metadata, which often names a table of samples, and --time-limit, which often limits an episode.
        entries = {key: value for key, value in vars(config).items() if key in _SETTING_KEYS}
        entries.pop("metadata", None)
        entries.pop("time_limit", None)
    elif isinstance(section, str | os.PathLike):
        raise ConfigError(f"'{_SECTION}' is a section. Write the location under it, as 'uri'.")
    elif _SECTION in entries:
        entries = _normalize_mapping(_SECTION, section)
        if isinstance(config, Mapping):
            _reject_misplaced_settings(config, entries)
    try:
        validate_keys("setting", entries, (*_SETTING_KEYS, _SECTION))
    except ConfigError as error:
        raise ConfigError(f"{error} In a larger config, put these under '{_SECTION}'.") from None
    if _SECTION in entries:
        raise ConfigError(f"'{_SECTION}' is nested in itself. Remove one level.")

    settings: dict[str, Any] = {
        key: value.strip() if isinstance(value, str) else value for key, value in entries.items()
    }
    settings = {key: value for key, value in settings.items() if not _is_unset(key, value)}
    for key, variable in _ENVIRONMENT_VARIABLES.items():
        if key not in settings and not _is_unset(key, os.environ.get(variable)):
            settings[key] = os.environ[variable]
    if "uri" not in settings:
        raise ConfigError(f"No 'uri' is set. Set it, bare or under '{_SECTION}', or set CLOUDCKPT_URI.")
    for key in _MAPPING_KEYS:
        if key in settings and not isinstance(settings[key], Tuning):
            settings[key] = {k: v for k, v in _normalize_mapping(key, settings[key]).items() if v is not None}
    if isinstance(settings.get("tuning"), dict):
        validate_keys("tuning option", settings["tuning"], [field.name for field in fields(Tuning)])
        settings["tuning"] = Tuning(**settings["tuning"])
    return settings


def _reject_misplaced_settings(config: Any, section: Mapping[str, Any]) -> None:
    """Reject a setting that lost its indentation. Any other key beside the section is the script's own."""
    names = {_normalize_key(key): key for key in config}
    following = list(dropwhile(lambda name: name != _SECTION, names))[1:]
    suspects = set(takewhile(_SETTING_KEYS.__contains__, following))
    has_own_keys = bool(names.keys() - {_SECTION, *_SETTING_KEYS})
    for name in sorted(suspects - _GENERIC_KEYS - section.keys()):
        value = config.get(names[name])
        is_likely = not has_own_keys or name.startswith("keep_") or str(value).startswith(("s3://", "gs://"))
        is_valid = isinstance(value, str | Path) if name == "backup" else not isinstance(value, bool)
        if is_likely and is_valid and not _is_unset(name, value):
            raise ConfigError(
                f"'{name}' is beside '{_SECTION}', where it has no effect. Move it into that section. "
                f"If it is the script's own key, set '{name}' to \"none\" in the section."
            )


def _normalize_key(key: Any) -> Any:
    return key.strip().lower().replace("-", "_") if isinstance(key, str) else key


def _is_unset(key: str, value: object) -> bool:
    # YAML reads `backup: None` as text, which must not become a directory. For `resume`, "none" is a value.
    null_values = ("", "null") if key == "resume" else ("", "null", "none")
    return value is None or (isinstance(value, str) and value.strip().lower() in null_values)


def _normalize_mapping(name: str, value: object) -> dict[str, Any]:
    if isinstance(value, argparse.Namespace):
        value = vars(value)
    if value is None:
        return {}
    if not isinstance(value, Mapping):
        raise ConfigError(f"{name} is a {type(value).__name__}. Give a mapping of keys to values.")
    original_keys = {_normalize_key(key): key for key in value}
    if len(original_keys) < len(value):
        raise ConfigError(f"{name} spells one key in two ways. Keep one.")
    # Read only our section: OmegaConf resolves each value that is read, and others may still be missing.
    selected = [_SECTION] if _SECTION in original_keys else original_keys
    try:
        return {key: value[original_keys[key]] for key in selected}
    except Exception as error:
        raise ConfigError(f"{name} has a value that cannot be resolved: {error}. Set it.") from None


def _reject_duplicate_keys(root: object, get_pairs: Callable[[Any], list[tuple[str, Any]]]) -> None:
    """`get_pairs` must include duplicates, since YAML and JSON parsers keep only a key's last value.

    Other sections belong to the script, and may repeat any key.
    """
    # Each distinct key is normalized once, since YAML aliases can repeat a long key many times.
    spellings = {key for key in dict(get_pairs(root)) if key.strip().lower() == _SECTION}
    sections = [value for key, value in get_pairs(root) if key in spellings]
    if len(sections) > 1:
        raise ValueError(f"{_SECTION!r} is set twice")
    for key, count in Counter(key for key, _ in get_pairs(sections[0] if sections else root)).items():
        if count > 1 and key in _SETTING_KEYS:
            raise ValueError(f"{key!r} is set twice")


def _parse_file(path: Path) -> object:
    parsers = {".yaml": _parse_yaml, ".yml": _parse_yaml, ".toml": _parse_toml, ".json": _parse_json}
    suffix = path.suffix.lower()
    if suffix not in parsers:
        raise ConfigError(f"{suffix!r} is no known kind of config file. {format_suggestion(suffix, parsers)}")
    try:
        with path.open("rb") as file:
            data = file.read(_MAX_BYTES + 1)
    except (OSError, ValueError) as error:
        raise ConfigError(f"cannot read it: {getattr(error, 'strerror', error)}. Check the path.") from None
    if len(data) > _MAX_BYTES:
        raise ConfigError(
            f"it is larger than {_MAX_BYTES >> 20} MiB, the limit for a config. {_SEPARATE_FILE_ADVICE}"
        )
    try:
        return parsers[suffix](data)
    except UnicodeError:
        raise ConfigError("it is not UTF-8 text. Save it as UTF-8.") from None
    except RecursionError:
        raise ConfigError("it is nested too deeply. Look for brackets that are never closed.") from None
    except (ValueError, OverflowError) as error:
        hints = [hint for pattern, hint in _INVISIBLE_CHARACTER_HINTS.items() if re.search(pattern, data)]
        message = f"cannot parse it: {truncate_middle(str(error), 300)}. Fix that line."
        raise ConfigError(" ".join([message, *hints])) from None


def _parse_json(data: bytes) -> object:
    pairs = json.loads(data, object_pairs_hook=tuple)
    _reject_duplicate_keys(pairs, lambda value: [*value] if isinstance(value, tuple) else [])
    return json.loads(data)


def _parse_toml(data: bytes) -> object:
    """TOML itself rejects duplicate keys."""
    text = data.decode("utf-8-sig")
    if long_key := re.search(_LONG_TOML_KEY, text):
        line = text.count("\n", 0, long_key.end()) + 1
        raise ValueError(f"a dotted key has more than {_MAX_KEY_COMPONENTS} parts in line {line}")
    if sum(key.count(".") for key in re.findall(_DOTTED_TOML_KEY, text)) > _MAX_KEY_DOTS:
        raise ConfigError(
            f"its dotted keys have more than {_MAX_KEY_DOTS:,} dots in all. {_SEPARATE_FILE_ADVICE}"
        )
    return tomllib.loads(text)


def _parse_yaml(data: bytes) -> object:
    import yaml

    def get_pairs(node: yaml.Node) -> list[tuple[str, Any]]:
        pairs = node.value if isinstance(node, yaml.MappingNode) else []
        return [(key.value, value) for key, value in pairs if isinstance(key, yaml.ScalarNode)]

    class Loader(yaml.SafeLoader):
        nodes = merged_keys = 0

        def fetch_flow_collection_start(self, token_class: Any) -> None:
            if self.flow_level >= _MAX_YAML_BRACKETS:
                raise ConfigError(
                    f"it is nested too deeply, with more than {_MAX_YAML_BRACKETS} open brackets in line "
                    f"{self.line + 1}. Look for brackets that are never closed."
                )
            super().fetch_flow_collection_start(token_class)

        def compose_node(self, parent: yaml.Node | None, index: Any) -> yaml.Node:
            self.nodes += 1
            if self.nodes > _MAX_YAML_NODES:
                raise ConfigError(
                    f"it has more than {_MAX_YAML_NODES:,} keys and values, the limit for YAML. "
                    f"{_SEPARATE_FILE_ADVICE}"
                )
            return super().compose_node(parent, index)

        def construct_scalar(self, node: Any) -> Any:
            # SafeLoader also accepts the obsolete `{=: *alias}` as a scalar, and converts it on every use.
            return yaml.constructor.BaseConstructor.construct_scalar(self, node)

        def construct_document(self, node: yaml.Node) -> Any:
            _reject_duplicate_keys(node, get_pairs)
            return super().construct_document(node)

        def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
            try:
                return super().construct_object(node, deep)
            except (ValueError, LookupError, AttributeError, OverflowError):  # such as `!!bool maybe`
                kind = node.tag.rpartition(":")[2]
                raise yaml.MarkedYAMLError(problem=f"no valid {kind}", problem_mark=node.start_mark) from None

        def flatten_mapping(self, node: yaml.MappingNode) -> None:
            # Other aliases share one object, but `<<` copies keys, and chains of them multiply.
            super().flatten_mapping(node)
            self.merged_keys += len(node.value)
            if self.merged_keys > _MAX_MERGED_KEYS:
                problem = f"`<<` merges more than {_MAX_MERGED_KEYS:,} keys"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=node.start_mark)

    def construct_text(loader: Loader, node: yaml.ScalarNode) -> str:
        text = loader.construct_scalar(node)
        return IntegerText(text) if node.tag.endswith(":int") else text

    for kind in ("int", "timestamp"):  # a directory name or a metadata value may look like a date
        Loader.add_constructor(f"tag:yaml.org,2002:{kind}", construct_text)
    # Other sections may use tags of their own, such as !include. Nothing is built from them.
    Loader.add_multi_constructor("", lambda loader, tag, node: YamlTag())
    try:
        return yaml.load(data, Loader)
    except yaml.MarkedYAMLError as error:  # its message quotes the line, which may contain a secret
        line = f" in line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise ValueError(f"{error.problem}{line}") from None
    except yaml.reader.ReaderError as error:
        raise ConfigError(
            f"it is not text that YAML allows ({error.reason}, at position {error.position}). "
            "Save it as UTF-8, without control characters."
        ) from None
