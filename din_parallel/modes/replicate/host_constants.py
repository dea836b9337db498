"""Sees that no host has built its own part of the data into the model.

A vocabulary or a mean that the script works out in Python becomes a constant of the graph. Were
it different on each host, the replicas would stay equal and still learn nonsense.
"""

import hashlib
import os
from pathlib import Path
from typing import TYPE_CHECKING, Iterable, List, Sequence

import numpy as np
import tensorflow.compat.v1 as tf

from din_parallel.graph.subgraph import Subgraph, Unsplittable
from din_parallel.modes.replicate.digests import digest
from din_parallel.modes.replicate.host_parts import GIVE_ALL_DATA

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

_TOPIC = "a comparison of the hosts' constants"


def require_alike_in_step(crew: "Crew", body: Subgraph) -> None:
    """Collective. Covers the graph's lookup tables too, which only the input may use."""
    graph = body.graph
    starts = tf.nest.flatten(graph.get_collection(tf.GraphKeys.TABLE_INITIALIZERS))
    tables = Subgraph(graph, [], [getattr(start, "op", start).name for start in starts], ())
    nodes = {node.name: node for node in (*body, *tables) if node.op == "Const"}
    names = sorted(nodes, key=lambda name: nodes[name].operation._id)
    constants = {n: tf.make_ndarray(nodes[n].operation.get_attr("value")) for n in names}
    values = (_with_contents(v) if n in tables.nodes else v for n, v in constants.items())
    require_alike(crew, names or list(body.nodes), values, "is a constant that differs")


def require_alike(
    crew: "Crew", owners: Sequence[str], values: Iterable[np.ndarray], problem: str
) -> None:
    """Collective. `owners` are the ops to blame, the last of them for all further values."""
    own = [_essence(crew, value) for value in values]
    everyones: List[List[str]] = crew.meet(_TOPIC, own)
    for host, other in zip(crew.host_parts.hosts, everyones):
        if other != everyones[0]:
            pairs = enumerate(zip(everyones[0], other))
            place = next((place for place, (a, b) in pairs if a != b), len(owners))
            raise Unsplittable(
                owners[min(place, len(owners) - 1)],
                f"{problem} between hosts {crew.host_parts.hosts[0]} and {host}, as a vocabulary, "
                f"a mean or a count does that each works out from its part of {crew.host_parts}",
                f"Work it out beforehand, and give it to every host. {GIVE_ALL_DATA}",
            )


def _with_contents(value: np.ndarray) -> np.ndarray:
    """A table's file stands for what is in it, wherever it lies."""
    if value.dtype != object or value.size != 1 or b"\0" in value.item():
        return value
    path = Path(os.fsdecode(value.item()))
    if not os.path.isfile(path):
        return value
    return np.frombuffer(hashlib.sha256(path.read_bytes()).digest(), "B")


def _essence(crew: "Crew", value: np.ndarray) -> str:
    """Names of local files are left out. They are meant to differ."""
    if value.dtype == object and value.size:
        found = crew.host_parts.sight([[os.fsencode(value.flat[0])]])
        if found.own or found.points_inside or any(map(os.path.isfile, found.common)):
            return "files"
    return digest(value)
