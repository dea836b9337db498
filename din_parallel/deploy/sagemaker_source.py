"""The script's directory, as the archive that each host unpacks into its working directory."""

import os
import tarfile
from pathlib import Path
from typing import IO, Collection, Iterator, NamedTuple, Optional

from din_parallel.errors import UsageError, say

# What marks a virtual environment, and an earlier rehearsal.
_NOT_SOURCE = ("pyvenv.cfg", "input/config/resourceconfig.json")


class Source(NamedTuple):
    # As the container finds it.
    script: str
    # At most one of these. With neither, the script is in the image.
    directory: Optional[Path] = None
    uri: Optional[str] = None


def find(script: str, source_dir: Optional[str]) -> Source:
    if source_dir is None:
        if os.path.isabs(script) and not os.path.exists(script):
            say(f"{script} is not on this machine, so it must be in the image.")
            return Source(script)
        return Source(Path(script).name, Path(script).parent.resolve())
    if source_dir.startswith("s3://"):
        if not source_dir.endswith(".tar.gz"):
            raise UsageError("a --source-dir on S3 must be a .tar.gz archive.")
        return Source(script, uri=source_dir)
    directory = Path(source_dir).resolve()
    if not directory.is_dir():
        raise UsageError(f"--source-dir {source_dir} is not a directory.")
    for candidate in (directory / script, Path(script)):
        path = candidate.parent.resolve() / candidate.name
        if path.is_file() and directory in path.parents:
            return Source(str(path.relative_to(directory)), directory)
    raise UsageError(f"the script {script} is not in --source-dir {source_dir}.")


def pack(source: Source, archive: IO[bytes], without: Collection[Path]) -> None:
    """Leaves out hidden files, where keys and repositories live, and virtual environments."""
    assert source.directory
    try:
        if not (source.directory / source.script).is_file():
            raise UsageError(f"cannot find the script {source.directory / source.script}.")
        files = {source.directory / source.script, *_files(source.directory, without, ())}
        with tarfile.open(fileobj=archive, mode="w:gz", dereference=True) as packed:
            for file in sorted(files):
                packed.add(str(file), str(file.relative_to(source.directory)), recursive=False)
    except OSError as error:
        raise UsageError(f"cannot pack the source: {error}.") from None
    say(f"packed {len(files)} file(s) of {source.directory}: {archive.tell() / 1e6:.1f} MB.")
    archive.seek(0)


def _files(directory: Path, without: Collection[Path], above: Collection[Path]) -> Iterator[Path]:
    """Files and empty directories. Follows links, whose targets the container would not have."""
    if directory.resolve() in above:
        return
    visible = [path for path in directory.iterdir() if not path.name.startswith(".")]
    if above and not visible:
        yield directory  # A script may count on it to write there.
    for path in visible:
        if path.name == "__pycache__" or path in without:
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and not any((path / sign).exists() for sign in _NOT_SOURCE):
            yield from _files(path, without, [*above, directory.resolve()])
