"""Fills placeholders in, and where a shell would, the variables of the environment."""

import re
from typing import Container, List, Mapping, Optional, Sequence

from din_parallel.queue.document import Value

WORD = r"[^\W\d][\w-]*"
VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
# Other braces, as in JSON, stay as they are. `{{lr}}` gives `{lr}`.
_PLACEHOLDER = rf"\{{(?P<text>\{{{WORD}\}})\}}|\{{(?P<key>{WORD})\}}"
_REFERENCE = rf"\$(?:(?P<dollar>\$)|(?P<bare>{VARIABLE})|\{{(?P<braced>{VARIABLE})\}})"
# What else a shell would replace.
_UNSUPPORTED = r"(?P<unsupported>\$[{(\d@*#?!][^\s/]{0,40})"


class Syntax:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    def read(self, value: Value, what: str, known: Container[str]) -> str:
        """Return the text, whose placeholders must be known."""
        text = value.text(what)
        for match in self._pattern.finditer(text):
            key, variable = match["key"], match.groupdict().get("braced")
            if match.groupdict().get("unsupported"):
                value.fail(
                    f"{match[0]} needs a shell. Only $NAME and ${{NAME}} are replaced here. "
                    "Write $$ for a dollar sign."
                )
            if key and key not in known:
                value.fail(
                    f"{{{key}}} is not in the grid. Write {{{{{key}}}}} for the text itself."
                )
            if variable and variable in known:
                value.fail(
                    f"{match[0]} could mean two things. Write {{{variable}}} for the job's value, "
                    f"or ${variable} for the environment's."
                )
        return text

    def keys(self, texts: Sequence[str]) -> List[str]:
        return [m["key"] for text in texts for m in self._pattern.finditer(text) if m["key"]]

    def variables(self, text: str) -> List[str]:
        names = (match["bare"] or match["braced"] for match in self._pattern.finditer(text))
        return [name for name in names if name]

    def filled(
        self,
        text: str,
        values: Mapping[str, str],
        own: Optional[Mapping[str, str]] = None,
        outer: Optional[Mapping[str, str]] = None,
    ) -> str:
        """A job's `own` variables hide the `outer` ones. Without those, the others stay."""

        def replacement(match: "re.Match[str]") -> str:
            if match["text"] or match["key"]:
                return match["text"] or values[match["key"]]
            name = match["bare"] or match["braced"]
            if own and name in own:
                return own[name]
            return match[0] if outer is None else match["dollar"] or outer.get(name, "")

        return self._pattern.sub(replacement, text)


# That of names and commands, and that of `workdir` and `env`.
PLAIN, WITH_VARIABLES = Syntax(_PLACEHOLDER), Syntax(f"{_REFERENCE}|{_UNSUPPORTED}|{_PLACEHOLDER}")
