"""Parses a YAML file, and refuses one that would take long to go through.

An alias repeats what its anchor holds, so a few hundred bytes can stand for billions of values.
The limits here therefore count each alias in full, and the rest of the queue needs no guard.
"""

import contextlib
from typing import List, Optional, Tuple

import yaml

from din_parallel.errors import UsageError

MOST_BYTES = 1 << 20
MOST_TOKENS = 100_000
MOST_VALUES = 100_000
MOST_CHARACTERS = 5_000_000
MOST_LEVELS = 50

# PyYAML's wheels have the loader in C, which is much faster.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)
_OPENING = (
    yaml.BlockMappingStartToken,
    yaml.BlockSequenceStartToken,
    yaml.FlowMappingStartToken,
    yaml.FlowSequenceStartToken,
)
_CLOSING = (yaml.BlockEndToken, yaml.FlowMappingEndToken, yaml.FlowSequenceEndToken)
_TOO_DEEP = f"this is nested more than {MOST_LEVELS} levels deep."
_TOO_LONG = (
    f"the file has more than {MOST_TOKENS:,} values and punctuation marks. Use a grid or anchors."
)
_TOO_LARGE = (
    f"with its aliases written out, the file has more than {MOST_VALUES:,} values or "
    f"{MOST_CHARACTERS:,} characters."
)


class _PastLimit(Exception):
    """Its arguments are a line, counted from 0, and the problem."""


def load(path: str) -> yaml.Node:
    """Return the file's tree, in which every scalar is still text. Raises `UsageError`."""
    try:
        with open(path, "rb") as file:
            content = file.read(MOST_BYTES + 1)
        if len(content) > MOST_BYTES:
            raise UsageError(f"{path} is larger than the {MOST_BYTES >> 20} MiB of a queue file.")
        _check_tokens(content)
        root: Optional[yaml.Node] = yaml.compose(content, _LOADER)
        if root is None:
            raise UsageError(f"{path} is empty. It needs a list of `jobs`.")
        _check_expansion(root)
        return root
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}.") from None
    except _PastLimit as error:
        line, problem = error.args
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


def _check_tokens(content: bytes) -> None:
    """Refuse what would stall the parser, or overflow its stack, before there is a tree."""
    depth = 0
    # The parser reports a mistake, since it may find an earlier one than the scanner does.
    with contextlib.suppress(yaml.YAMLError):
        for number, token in enumerate(yaml.scan(content, _LOADER)):
            depth += isinstance(token, _OPENING) - isinstance(token, _CLOSING)
            if depth > MOST_LEVELS:
                raise _PastLimit(token.start_mark.line, _TOO_DEEP)
            if depth < 0:
                return  # The parser stops here.
            if number > MOST_TOKENS:
                raise _PastLimit(token.start_mark.line, _TOO_LONG)
            if isinstance(token, yaml.DirectiveToken) and token.name == "TAG":
                raise _PastLimit(token.start_mark.line, "remove %TAG, which means nothing here.")


def _check_expansion(root: yaml.Node) -> None:
    values = characters = 0
    # Each entry is a node, and the lists and mappings that lead to it.
    pending: List[Tuple[yaml.Node, Tuple[yaml.Node, ...]]] = [(root, ())]
    while pending:
        node, parents = pending.pop()
        if isinstance(node, yaml.ScalarNode):
            characters += len(node.value)
        elif node in parents:
            raise _PastLimit(parents[-1].start_mark.line, "this includes itself.")
        elif len(parents) >= MOST_LEVELS:
            raise _PastLimit(node.start_mark.line, _TOO_DEEP)
        else:
            is_list = isinstance(node, yaml.SequenceNode)
            children = node.value if is_list else [each for pair in node.value for each in pair]
            values += len(children)
            parents = (*parents, node)
            pending += [(child, parents) for child in reversed(children)]
        if values > MOST_VALUES or characters > MOST_CHARACTERS:
            # Three levels down is a job, or an anchor, which says more than its innermost value.
            raise _PastLimit((*parents, node)[:3][-1].start_mark.line, _TOO_LARGE)
