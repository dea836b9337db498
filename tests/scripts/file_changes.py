"""Makes the same random changes to two equal trees, one really and one in an overlay.

Usage: DIRECTORY OVERLAYS ROUNDS. It needs the sandbox's library, and fails at the first difference.
"""

import errno
import os
import random
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from din_parallel.sandbox import commit
from din_parallel.sandbox.library import real
from din_parallel.sandbox.overlay import Overlay

NAMES = ["a", "b", "d", "e", "link"]


def plant(root):
    for directory in ("d/d/d", "d/e", "e"):
        (root / directory).mkdir(parents=True)
    for name in ("a", "b", "d/a", "d/d/a", "d/d/d/b", "e/b"):
        (root / name).write_text(f"old {name}")
    (root / "link").symlink_to("d/d")
    (root / "d/link").symlink_to("../a")


def shell(*words):
    return subprocess.run(words, capture_output=True, env={"PATH": os.defpath}).returncode


def write(path, mode, text):
    with open(path, mode) as file:
        file.write(text)


def inside(directory, action):
    before = os.getcwd()
    os.chdir(directory)
    try:
        return os.path.relpath(os.getcwd(), before), action()
    finally:
        os.chdir(before)


def replace_atomically(path, text):
    descriptor, draft = tempfile.mkstemp(dir=os.path.dirname(path) or ".")
    os.write(descriptor, text.encode())
    os.close(descriptor)
    try:
        os.replace(draft, path)
    except OSError:
        os.remove(draft)
        raise


CHANGES = [
    lambda p, q: write(p, "w", q),
    lambda p, q: write(p, "a", q),
    lambda p, q: write(p, "x", q),
    lambda p, q: write(p, "r+", "X"),
    lambda p, q: Path(p).read_text(),
    lambda p, q: os.truncate(p, 2),
    lambda p, q: os.chmod(p, 0o750),
    lambda p, q: os.remove(p),
    lambda p, q: os.rmdir(p),
    lambda p, q: os.mkdir(p),
    lambda p, q: os.makedirs(p, exist_ok=True),
    lambda p, q: os.rename(p, q),
    lambda p, q: os.symlink(os.path.basename(q), p),
    lambda p, q: shutil.rmtree(p),
    lambda p, q: shutil.copy2(p, q),
    lambda p, q: replace_atomically(p, q),
    lambda p, q: sorted((e.name, e.is_dir(), e.is_symlink()) for e in os.scandir(p)),
    lambda p, q: os.path.relpath(os.path.realpath(p)),
    lambda p, q: inside(p, lambda: write("b", "a", q)),
    lambda p, q: shell("rm", "-rf", p),
    lambda p, q: shell("mv", p, q),
    lambda p, q: shell("sh", "-c", 'echo "$2" >> "$1"', "sh", p, q),
    lambda p, q: shell("sed", "-i", "s/old/new/", p),
]


def change(seed):
    draw, results = random.Random(seed), []
    for _ in range(25):
        paths = ["/".join(draw.choices(NAMES, k=draw.choice([1, 1, 2, 2, 3]))) for _ in "pq"]
        number = draw.randrange(len(CHANGES))
        try:
            result = CHANGES[number](*paths)
        except OSError as error:
            # Of two paths that are both wrong, either may be named.
            result = errno.errorcode.get(error.errno, "").replace("ENOTDIR", "ENOENT")
        results.append((number, paths, result))
    return results


def contents(root):
    found = {}
    for path in root.iterdir():
        if path.is_symlink():
            found[path.name] = "link", os.readlink(path)
        else:
            found[path.name] = contents(path) if path.is_dir() else path.read_text()
    return found


for seed in range(int(sys.argv[3])):
    first, second = (Path(sys.argv[1], str(seed), name, "tree") for name in ("first", "second"))
    plant(first), plant(second)
    untouched = contents(second)
    os.chdir(first)
    expected = change(seed)
    overlay = Overlay.create(tempfile.mkdtemp(dir=sys.argv[2]))
    overlay.enter()
    os.chdir(second)
    for ours, theirs in zip(change(seed), expected):
        assert ours == theirs, (seed, ours, theirs, expected)
    assert contents(second) == contents(first), seed
    assert contents(real(second)) == untouched, seed
    with open("../held", "w") as held:
        print("before", file=held, flush=True)
        commit.apply(list(overlay.entries()), overlay.removed(), lambda _: False)
        commit.leave(overlay)
        overlay.remove()
        print("after", file=held)
    assert contents(real(second)) == contents(first), seed
    assert real(second.with_name("held")).read_text() == "before\nafter\n"
print("alike")
