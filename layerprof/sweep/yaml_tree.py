"""A YAML file as text, lists and mappings that know their lines.

Scalars stay text, as on a command line, so that YAML cannot turn `010` into 8 or `1:30` into 90.
"""

from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml

from layerprof.spec.errors import UsageError, spelling

MOST_BYTES = 128 * 1024
MOST_VALUES = 50_000  # with every alias expanded
DEEPEST = 8


@dataclass(frozen=True)
class Node:
    value: "str | list[Node] | dict[str, Node] | None"
    place: str  # the file and the line

    def plain(self) -> Any:
        if isinstance(self.value, list):
            return [item.plain() for item in self.value]
        if isinstance(self.value, dict):
            return {key: item.plain() for key, item in self.value.items()}
        return self.value

    def items(self) -> list["Node"]:
        return self.value if isinstance(self.value, list) else [self]

    def error(self, problem: object) -> UsageError:
        return UsageError(f"{self.place}: {problem}")


class _Expansion:
    def __init__(self, path: Path) -> None:
        self._path, self._values = path, 0

    def _at(self, node: yaml.Node) -> Node:
        return Node(None, f"{self._path}, line {node.start_mark.line + 1}")

    def expand(self, node: yaml.Node, depth: int = 0) -> Node:
        here = self._at(node)
        self._values += 1
        if self._values > MOST_VALUES or depth > DEEPEST:
            raise here.error(
                f"with its aliases expanded, a config may hold {MOST_VALUES:,} values, nested "
                f"{DEEPEST} deep"
            )
        if not node.tag.startswith("tag:yaml.org,2002:") or "python/" in node.tag:
            raise here.error(f"a config holds plain values, and no tag such as {node.tag}")
        if isinstance(node, yaml.MappingNode):
            return Node(self._entries(node, depth), here.place)
        if isinstance(node, yaml.SequenceNode):
            self._refuse_split_values(node)
            return Node([self.expand(item, depth + 1) for item in node.value], here.place)
        return here if node.tag.endswith(":null") else Node(node.value, here.place)

    def _entries(self, node: yaml.MappingNode, depth: int) -> dict[str, Node]:
        entries: dict[str, Node] = {}
        lines: dict[str, int] = {}
        for key, value in node.value:
            here = self._at(key)
            if not isinstance(key, yaml.ScalarNode):
                raise here.error("a key must be a word")
            if first := lines.get(spelling(key.value)):
                raise here.error(f"the key {key.value!r} is repeated from line {first}")
            if value.value == "":
                raise here.error(f"{key.value} needs a value")
            lines[spelling(key.value)] = key.start_mark.line + 1
            entries[key.value] = Node(self.expand(value, depth + 1).value, here.place)
        return entries

    def _refuse_split_values(self, node: yaml.SequenceNode) -> None:
        """In brackets, YAML cuts `attn=sdpa,mul=cueq` and `1,024` in two."""
        for left, right in pairwise(node.value):
            bare = all(isinstance(n, yaml.ScalarNode) and not n.style for n in (left, right))
            if bare and left.end_mark.index + 1 == right.start_mark.index:
                typed = f"{left.value},{right.value}"
                if "=" in left.value:
                    raise self._at(left).error(
                        f"{typed} could be one item or two; quote it, or add a space"
                    )
                if right.value.isdecimal() and right.value.startswith("0") and right.value != "0":
                    raise self._at(left).error(f"write {typed} without the comma")


def _syntax_error(path: Path, error: yaml.MarkedYAMLError) -> UsageError:
    mark, opened = error.problem_mark, error.context_mark
    assert mark
    problem = " ".join(filter(None, [error.context, error.problem]))
    if "'\\t'" in problem:
        problem = "YAML allows no tab here; use spaces"
    elif opened and opened.line != mark.line:
        problem = f"{error.context} from line {opened.line + 1}, {error.problem}"
    before, pasted, _ = (mark.buffer or "").partition("\xa0")
    if pasted:
        line = before.count("\n") + 1
        problem += f"; line {line} has a no-break space, which YAML does not take for a space"
    return UsageError(f"{path}, line {mark.line + 1}: {problem}")


def read_tree(path: Path) -> Node:
    try:
        with path.open("rb") as file:
            content = file.read(MOST_BYTES + 1)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > MOST_BYTES:
        raise UsageError(f"{path} is too large: the limit for a config is {MOST_BYTES // 1024} KiB")
    try:
        root = yaml.compose(content, yaml.SafeLoader)
    except yaml.MarkedYAMLError as error:
        raise _syntax_error(path, error) from None
    except yaml.reader.ReaderError as error:
        line = content.count(b"\n", 0, error.position) + 1
        raise UsageError(f"{path}, line {line}: {error.reason}; save it as UTF-8 text") from None
    except (OverflowError, ValueError):  # from PyYAML's chr()
        raise UsageError(f"{path}: a \\U in double quotes names no character") from None
    except RecursionError:
        raise UsageError(f"{path}: a config may be nested {DEEPEST} deep") from None
    return Node(None, str(path)) if root is None else _Expansion(path).expand(root)
