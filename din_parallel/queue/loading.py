"""Parses a YAML file, and refuses one that would take long to go through.

An alias repeats what its anchor holds, so a few hundred bytes can stand for billions of values.
The limits here therefore count each alias in full, and the rest of the queue needs no guard.
"""

import re
from typing import Dict, List, Optional, Tuple

import yaml

from din_parallel.errors import UsageError

MOST_BYTES = 16 << 20
MOST_VALUES = 1_000_000
MOST_CHARACTERS = 20_000_000
MOST_LEVELS = 300
# The parser compares each with all those before it, and only then lets itself be stopped.
_MOST_DIRECTIVES = 100

# PyYAML's wheels have the loader in C, which is much faster.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_STILL_OPEN = (0, 0, 0)
_TOO_DEEP = f"this is nested more than {MOST_LEVELS} levels deep."
_TOO_LARGE = (
    f"with its aliases written out, the file has more than {MOST_VALUES:,} values or "
    f"{MOST_CHARACTERS:,} characters."
)


class _PastLimit(Exception):
    """Its arguments are the parser's event and the problem."""


def load(path: str) -> yaml.Node:
    """Return the file's tree, in which every scalar is still text. Raises `UsageError`."""
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UsageError(f"{path} is larger than the {MOST_BYTES >> 20} MiB of a queue file.")
        # Without its zero bytes, ASCII that is saved as UTF-16 reads as ASCII.
        if len(re.findall(rb"%TAG[ \t]+!", content.replace(b"\0", b""))) > _MOST_DIRECTIVES:
            raise UsageError(
                f"{path} has too many directives: remove %TAG, which it does not need."
            )
        _check_size(content)
        root: Optional[yaml.Node] = yaml.compose(content, _LOADER)
        if root is None:
            raise UsageError(f"{path} is empty. It needs a list of `jobs`.")
        return root
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except _PastLimit as error:
        event, problem = error.args
        line = event.start_mark.line
    except yaml.reader.ReaderError as error:
        line = content[: error.position].count(b"\n")
        problem = f"this is not plain text ({error.reason}). Save it as UTF-8."
    except yaml.MarkedYAMLError as error:
        start = error.context_mark
        # A quote or a bracket that is left open shows only further down.
        context = f", {error.context} from line {start.line + 1}" if start else ""
        line = error.problem_mark.line if error.problem_mark else 0
        # Quoted, a tab or an odd space can be seen.
        typed = b"".join(content.splitlines()[line : line + 1]).decode(errors="replace").strip(" ")
        shown = repr(typed[:80]) if typed and "\0" not in typed else "this"
        problem = (
            f"{shown} is not YAML ({error.problem}{context}). Indent with plain spaces, and quote "
            "a word that has braces or a colon in it."
        )
    raise UsageError(f"{path}, line {line + 1}: {problem}")


def _check_size(content: bytes) -> None:
    """Add up the parser's events, so that no tree is built of a file that is past a limit."""
    values = characters = 0
    # By anchor: the values, characters and levels that an alias stands for.
    sizes: Dict[Optional[str], Tuple[int, int, int]] = {}
    # For each open list or mapping: its anchor, and the values and characters before it.
    parents: List[Tuple[Optional[str], int, int]] = []
    # For the file and each of those: the levels of its deepest entry so far.
    heights = [0]
    for event in yaml.parse(content, _LOADER):
        if isinstance(event, yaml.ScalarEvent):
            size = sizes[event.anchor] = 1, len(event.value) + len(event.tag or ""), 0
        elif isinstance(event, yaml.AliasEvent):
            size = sizes.get(event.anchor, (1, 0, 0))  # `compose` reports an unknown one.
            if size is _STILL_OPEN:
                raise _PastLimit(event, "this includes itself.")
        elif isinstance(event, yaml.CollectionStartEvent):
            parents.append((event.anchor, values, characters))
            heights.append(0)
            sizes[event.anchor] = _STILL_OPEN
            size = 1, len(event.tag or ""), 0
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, values_before, characters_before = parents.pop()
            size = 0, 0, heights.pop() + 1
            sizes[anchor] = values - values_before, characters - characters_before, size[2]
        else:
            continue
        more_values, more_characters, levels = size
        values += more_values
        characters += more_characters
        heights[-1] = max(heights[-1], levels)
        if len(parents) + levels > MOST_LEVELS:
            raise _PastLimit(event, _TOO_DEEP)
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            raise _PastLimit(event, _TOO_LARGE)
