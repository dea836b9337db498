"""Command lines that keep the user's words as text, through shells and launchers."""

import os
import shlex
from typing import Iterable, List

from din_parallel.deploy.submission import Submission


def run_words(submission: Submission) -> List[str]:
    """What each rank runs. Restarts are left to the platform, since a rank cannot relaunch."""
    options = [word for word in submission.run_options if not word.startswith("--max-restarts=")]
    return ["din-parallel", "run", *options, "--", submission.job.script, *submission.job.arguments]


def quote(word: str) -> str:
    """One word for bash, on one line: sbatch refuses a script that has CR LF anywhere."""
    if word.isprintable():
        return shlex.quote(word)
    escaped = (
        chr(byte) if 32 <= byte < 127 and chr(byte) not in "\\'" else f"\\x{byte:02x}"
        for byte in os.fsencode(word)
    )
    return f"$'{''.join(escaped)}'"


def join(words: Iterable[str]) -> str:
    return " ".join(quote(word) for word in words)
