"""Reading the user's YAML files, with size limits and with errors that name the line."""

import json
import re
from pathlib import Path
from typing import Any

import yaml

from rank_runtime.errors import BadInput

MAX_BYTES = 8 << 20
MAX_DEPTH = 64
MAX_VALUES = 2_000_000

# YAML 1.1 reads 12:00:00 as 43200, 010 as 8 and 2024-01-02 as a date. Here all three stay text.
_NUMBERS = {
    "tag:yaml.org,2002:int": r"[-+]?(0|[1-9][0-9_]*|0x[0-9a-fA-F_]+|0b[01_]+)",
    "tag:yaml.org,2002:float": r"[-+]?(([0-9][0-9_]*\.[0-9_]*|\.[0-9]+)([eE][-+]?[0-9]+)?"
    r"|[0-9][0-9_]*[eE][-+]?[0-9]+|\.(inf|Inf|INF))|\.(nan|NaN|NAN)",
}
# Text that was copied from a web page has no-break and other Unicode spaces where YAML needs plain ones.
_UNICODE_SPACE = re.compile(r"^ *(?:[\w.-]+:|-)?([\u00a0\u2000-\u200b\u3000])\s*[^\s#]", re.MULTILINE)
_DISABLED_IMPLICIT_TAGS = {*_NUMBERS, "tag:yaml.org,2002:timestamp", "tag:yaml.org,2002:value"}
_Base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


def _keep_script_arguments_as_strings(mapping: yaml.MappingNode) -> None:
    """Tag a script's arguments as strings, so that it gets `3e-4`, `1.10` and `no` as they were written."""
    for key, value in mapping.value:
        in_section = value.value if key.value == "script" and isinstance(value, yaml.MappingNode) else []
        lists = [each for name, each in in_section if name.value in ("args", "resume_args")]
        for arguments in [*lists, *([value] if key.value in ("script.args", "script.resume_args") else [])]:
            for argument in arguments.value if isinstance(arguments, yaml.SequenceNode) else ():
                if isinstance(argument, yaml.ScalarNode):
                    argument.tag = "tag:yaml.org,2002:str"


class _Loader(_Base):  # type: ignore[misc]
    """A safe loader that refuses duplicate keys, and reads only the forms in `_NUMBERS` as numbers."""

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _keep_script_arguments_as_strings(node)
        seen = set()
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.value != "<<":
                if key.value in seen and not hasattr(node, "was_merged"):
                    raise yaml.MarkedYAMLError(
                        problem=f"{key.value} is given twice", problem_mark=key.start_mark
                    )
                seen.add(key.value)
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        if any(key.value == "<<" for key, _ in node.value):
            node.was_merged = True  # type: ignore[attr-defined]
        super().flatten_mapping(node)


_Loader.yaml_implicit_resolvers = {
    first: [(tag, pattern) for tag, pattern in resolvers if tag not in _DISABLED_IMPLICIT_TAGS]
    for first, resolvers in _Base.yaml_implicit_resolvers.items()
}
for _tag, _pattern in _NUMBERS.items():
    _Loader.add_implicit_resolver(_tag, re.compile(f"^(?:{_pattern})$"), list("-+.0123456789"))


def read_text(path: Path) -> str:
    """Return the text of a file in UTF-8, UTF-16 or UTF-32, or raise BadInput."""
    try:
        with path.open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{path}: {error.strerror}.") from None
    if len(data) > MAX_BYTES:
        raise BadInput(f"{path} is larger than {MAX_BYTES >> 20} MB, the limit for a config.")
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise BadInput(f"{path}, line {line}: the text is not UTF-8. Save the file as UTF-8.") from None


def parse_yaml(text: str, path: Path) -> Any:
    """Return the value of a YAML document, or raise BadInput. `path` only names it in error messages."""
    if match := _UNICODE_SPACE.search(text):
        line = text.count("\n", 0, match.start()) + 1
        raise BadInput(f"{path}, line {line}: U+{ord(match[1]):04X} stands where YAML needs a plain space.")
    try:
        _check_limits(text, path)
        return yaml.load(text, Loader=_Loader)
    except yaml.MarkedYAMLError as error:
        number = error.problem_mark.line if error.problem_mark else 0
        bad_line = "".join(text.splitlines()[number : number + 1])
        problem = "YAML allows no tab here. Use spaces" if "\t" in bad_line else error.problem
        raise BadInput(
            f"{path}, line {number + 1}: {problem}.\n  {bad_line.strip()[:200]}".rstrip()
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise BadInput(f"{path} is not YAML: {str(error).splitlines()[0]}.") from None


def _check_limits(text: str, path: Path) -> None:
    """Refuse a document that is too deep or too large. Aliases are counted without being expanded."""
    num_values = 0
    open_nodes: list[tuple[str | None, int]] = []
    size_of_anchor: dict[str | None, int] = {}
    for event in yaml.parse(text, Loader=_Loader):
        if isinstance(event, yaml.AliasEvent):
            is_inside_itself = any(anchor == event.anchor for anchor, _ in open_nodes)
            num_values += MAX_VALUES if is_inside_itself else size_of_anchor.get(event.anchor, 1)
        elif isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append((event.anchor, num_values))
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before = open_nodes.pop()
            size_of_anchor[anchor] = num_values - before + 1
        num_values += 1
        depth = len(open_nodes)
        if (
            isinstance(event, yaml.ScalarEvent)
            and event.end_mark
            and text.startswith(":", event.end_mark.index)
        ):
            depth += event.value.count(".")  # A dotted key is a level for each part.
        if depth > MAX_DEPTH:
            raise BadInput(f"{path} nests deeper than {MAX_DEPTH} levels, the limit for a config.")
        if num_values > MAX_VALUES:
            raise BadInput(f"{path} expands to more than {MAX_VALUES:,} values, the limit for a config.")
