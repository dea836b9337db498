"""YAML as it was typed: every value stays text, and knows its line."""

import difflib
import os
from pathlib import Path
from typing import Dict, List, NoReturn, Optional, Sequence

import yaml

from din_parallel.errors import UsageError


class Value:
    """`0.10` and `no` must reach a command as they stand, so nothing is converted unasked."""

    def __init__(self, node: yaml.Node, source: str) -> None:
        self._node, self._source = node, source

    @classmethod
    def read(cls, path: str) -> "Value":
        try:
            content = Path(path).read_bytes()
            node = yaml.compose(content, yaml.SafeLoader)
        except OSError as error:
            raise UsageError(f"cannot read {path}: {error.strerror}.") from None
        except yaml.MarkedYAMLError as error:
            raise UsageError(_not_yaml(path, error)) from None
        except yaml.reader.ReaderError as error:
            if error.encoding == "unicode":  # Its position then counts letters, not bytes.
                line = content.decode(errors="replace")[: error.position].count("\n") + 1
                raise UsageError(f"{path}, line {line}: remove the control character.") from None
            line = content[: error.position].count(b"\n") + 1
            raise UsageError(f"{path}, line {line}: {error.reason}. Save it as UTF-8.") from None
        except (OverflowError, ValueError):
            raise UsageError(f"{path} has a \\U that is no character. Use single quotes.") from None
        except RecursionError:
            raise UsageError(f"{path} is nested too deeply.") from None
        if node is None:
            raise UsageError(f"{path} is empty. It needs a list of `jobs`.")
        return cls(node, path)

    @property
    def line(self) -> int:
        return int(self._node.start_mark.line) + 1

    @property
    def is_list(self) -> bool:
        return isinstance(self._node, yaml.SequenceNode)

    def fail(self, problem: str) -> NoReturn:
        raise UsageError(f"{self._source}, line {self.line}: {problem}")

    def text(self, what: str) -> str:
        if not isinstance(self._node, yaml.ScalarNode):
            self.fail(f'{what} must be text. Quote it if it has braces or a colon: "{{dir}}".')
        if not self._node.value and not self._node.style:
            self.fail(f"{what} is missing.")
        if any(letter == "\0" or "\ud800" <= letter <= "\udfff" for letter in self._node.value):
            self.fail(f"{what} has a character that a command cannot be given.")
        try:
            os.fsencode(self._node.value)
        except UnicodeEncodeError:
            self.fail(f"{what} cannot be written in this locale. Set LC_ALL=C.UTF-8.")
        return str(self._node.value)

    def count(self, what: str, least: int) -> int:
        text = self.text(what).strip()
        if not (text.isdecimal() and len(text) < 10 and int(text) >= least):
            self.fail(f"{what} is {text!r}, but must be a whole number, {least} or more.")
        return int(text)

    def entries(self, what: str, example: str) -> List["Value"]:
        if not self.is_list or not self._node.value:
            self.fail(f"{what} must be a list of one or more, as in {example}.")
        return [Value(node, self._source) for node in self._node.value]

    def words(self, what: str, example: str) -> List["Value"]:
        """Refuses `[a, --sizes=64,32]`, which YAML reads as three."""
        words = self.entries(what, example)
        pairs = list(zip(words, words[1:]))
        tight = [
            (left, right)
            for left, right in pairs
            if right._node.start_mark.index == left._node.end_mark.index + 1
        ]
        for left, right in tight if len(tight) < len(pairs) else ():
            nodes = left._node, right._node
            if all(isinstance(node, yaml.ScalarNode) and not node.style for node in nodes):
                right.fail(
                    f"YAML reads {left._node.value},{right._node.value} as two words. "
                    "Quote it if it is one, or else put a space after the comma."
                )
        return words

    def fields(
        self, what: str, known: Optional[Sequence[str]] = None, within: Sequence[yaml.Node] = ()
    ) -> Dict[str, "Value"]:
        """With those of any `<<: *anchor`. `within` has the mappings that merge this one."""
        if not isinstance(self._node, yaml.MappingNode):
            self.fail(f"{what} must have the form `key: value`.")
        own: Dict[str, Value] = {}
        merged: Dict[str, Value] = {}
        for pair in self._node.value:
            key, value = (Value(node, self._source) for node in pair)
            name = key.text("a key")
            if name == "<<":
                if self._node in within:
                    key.fail(f"{what} includes itself.")
                for base in value.entries("<<", "[*a, *b]") if value.is_list else [value]:
                    merged = {**base.fields(what, known, [*within, self._node]), **merged}
                continue
            if name in own:
                key.fail(f"`{name}` is given twice.")
            if known is not None and name not in known:
                close = difflib.get_close_matches(name, known, 1)
                hint = f"Did you mean `{close[0]}`?" if close else f"It has {', '.join(known)}."
                key.fail(f"{what} has no key `{name}`. {hint}")
            own[name] = value
        return {**merged, **own}


def _not_yaml(path: str, error: yaml.MarkedYAMLError) -> str:
    mark, start = error.problem_mark or error.context_mark, error.context_mark
    place = f"{path}, line {mark.line + 1}" if mark else path
    # A quote or a bracket that is left open shows only further down.
    context = f", {error.context} from line {start.line + 1}" if start else ""
    hint = "Indent with plain spaces, and quote a word that has braces or a colon in it."
    return f"{place}: this is not YAML ({error.problem}{context}). {hint}"
