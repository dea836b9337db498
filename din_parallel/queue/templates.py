"""Fills placeholders in, and where a shell would, the variables of the environment."""

import re
from typing import Container, List, Mapping, Optional, Sequence

from din_parallel.queue.document import Value

WORD = r"[^\W\d][\w-]*"
VARIABLE = r"[A-Za-z_][A-Za-z0-9_]*"
# Other braces, as in JSON, stay as they are. `{{lr}}` gives `{lr}`.
_PLACEHOLDER = rf"\{{(?P<text>\{{{WORD}\}})\}}|\{{(?P<key>{WORD})\}}"
_REFERENCE = rf"\$(?:(?P<dollar>\$)|(?P<bare>{VARIABLE})|\{{(?P<braced>{VARIABLE})\}})"


class Syntax:
    def __init__(self, pattern: str) -> None:
        self._pattern = re.compile(pattern)

    def read(self, value: Value, what: str, known: Container[str]) -> str:
        """Return the text, whose placeholders must be known."""
        text = value.text(what)
        for match in self._pattern.finditer(text):
            key, variable = match["key"], match.groupdict().get("braced")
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

    def filled(
        self, text: str, values: Mapping[str, str], variables: Optional[Mapping[str, str]] = None
    ) -> str:
        """Without `variables`, references to them stay as they are."""

        def replacement(match: "re.Match[str]") -> str:
            if match["text"] or match["key"]:
                return match["text"] or values[match["key"]]
            if variables is None:
                return match[0]
            return match["dollar"] or variables.get(match["bare"] or match["braced"], "")

        return self._pattern.sub(replacement, text)


# That of names and commands, and that of `workdir` and `env`.
PLAIN, WITH_VARIABLES = Syntax(_PLACEHOLDER), Syntax(f"{_REFERENCE}|{_PLACEHOLDER}")
