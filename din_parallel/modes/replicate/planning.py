"""Prepares a step that the ranks take together, and sees that all mean the same one."""

import itertools
import zlib
from typing import TYPE_CHECKING, Dict, List, NamedTuple, Optional, Sequence, Set, Tuple

import numpy as np

from din_parallel.compat import marks
from din_parallel.config import Options
from din_parallel.engine.replica import Replica
from din_parallel.engine.variables import Parcel
from din_parallel.errors import docs_page
from din_parallel.graph import rng
from din_parallel.graph.batch import Feeds
from din_parallel.graph.replicated.contraction import GROUPS
from din_parallel.graph.replicated.exchange import Wire
from din_parallel.graph.replicated.merging import Roles, find_roles
from din_parallel.graph.replicated.rewrite import Recipe, ReplicaPlan, rewrite
from din_parallel.graph.replicated.spread import SAME, USE_SPLIT_MODE
from din_parallel.graph.replicated.stores import variable_shape
from din_parallel.graph.replicated.study import Study, derivations_in
from din_parallel.graph.subgraph import Subgraph, Unsplittable, producer_name
from din_parallel.modes.replicate import fetches, host_constants, notices
from din_parallel.modes.replicate.digests import digest
from din_parallel.modes.replicate.optimizers import options_of
from din_parallel.modes.replicate.route import Route
from din_parallel.runtime.horovod_graphs import summing

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew

_TOPIC = "the planning of a step"
_OR_THE_API = (
    "Use split mode, the default, which divides the script's own batches. Or shard the data in "
    f"the script with the adapter API ({docs_page('adapter-api.md')})."
)
_numbers = itertools.count()


class Prepared(NamedTuple):
    options: Options
    # For a run that applies its update, and for one that only accumulates.
    applying: ReplicaPlan
    accumulating: Optional[ReplicaPlan]
    # Runs with the same gradients count towards the same update, whatever else they fetch.
    gradients: Tuple[str, ...]
    fetches: List[fetches.Fetch]
    step_variable: Optional[str]
    own_variables: Set[str]
    operations: Tuple[float, float]
    # Whether neighbouring rows belong together, so that a batch must not be cut.
    has_groups: bool
    # All that the ranks exchange and write, and a number for it.
    manifest: List[str]
    code: int
    # For a step that the ranks take apart, to merge later.
    roles: Optional[Roles] = None


class Planner:
    """One for a session."""

    def __init__(self, crew: "Crew", replica: Replica, session_name: str) -> None:
        self._crew = crew
        self._replica = replica
        self._session_name = session_name
        self._streams: Set[str] = set()
        # For each sparse gradient: whether it travels dense. The first decision stands.
        self._dense: Dict[str, bool] = {}
        self._loaded: Set[str] = set()
        self._has_planned_training = False

    def prepare(self, route: Route, feeds: Feeds, rows: Optional[int]) -> Prepared:
        """Collective, also for ranks that have this route's plan. Raises `Unsplittable`."""
        crew = self._crew
        given = {name: feeds[name] for name in route.subgraph.feeds}
        digests = crew.meet(_TOPIC, {name: digest(value) for name, value in given.items()})
        differing = {name for name in given if len({own.get(name) for own in digests}) > 1}
        crew.start_collectives()
        if crew.host_parts and route.trains:
            host_constants.require_alike_in_step(crew, route.divide())
        study = None
        if route.prepared is None:
            with crew.report.timing("planning"):
                study = self._study(route, feeds, differing, rows)
        for proposal in crew.meet(_TOPIC, self._propose(study) if study else {}):
            self._dense = {**proposal, **self._dense}
        if study:
            with crew.report.timing("planning"):
                route.prepared = self._write(route, study)
        self._has_planned_training |= route.trains
        assert route.prepared
        return route.prepared

    def _study(self, route: Route, feeds: Feeds, differing: Set[str], rows: Optional[int]) -> Study:
        body, counter = route.divide(), route.counter
        assert counter
        own_rows = counter.rows(feeds)
        fed = [name for name in route.subgraph.feeds if body.consumers[name] and feeds[name].ndim]
        # Such as a recurrent state, which starts alike on all ranks.
        by_row = [name for name in fed if len(feeds[name]) == own_rows]
        if route.trains and self._crew.shards_input and self._crew.size > 1:
            # Rows from each host's own part differ without being sharded. After a step, so may a
            # recurrent state.
            may_be_loaded = self._crew.host_parts and not self._has_planned_training
            suspects = by_row if may_be_loaded else set(by_row) - differing
            alike = [name for name in suspects if len(np.unique(feeds[name])) > 1]
            self._require_wired_input(route, body, alike if route.batch else fed)
        counter = counter._replace(axes={**dict.fromkeys(by_row, 0), **counter.axes})

        def evaluate(tensor: str) -> Optional[float]:
            part = body.part([tensor])
            if any(node.operation.op_def.is_stateful and node.op != "Assert" for node in part):
                return None
            if tensor in feeds:
                return float(feeds[tensor])
            connected = {
                to: feeds[source] for to, source in body.connections.items() if source in feeds
            }
            return float(self._replica.evaluate([tensor], [], {**feeds, **connected})[0])

        fed_rows = {*route.batch, *counter.axes, *counter.sparse, *differing}
        study = Study(body, feeds, counter, fed_rows, rows, evaluate)
        by_record = any(self._crew.report.sharding.get(n.name) == "record" for n in route.reads)
        for name, why in study.doubts().items():
            if why == GROUPS and by_record:
                problem = f"{why}, and sharding would tear neighbouring records apart"
                raise Unsplittable(name, problem, f"Make each group one record. {USE_SPLIT_MODE}")
        return study

    def _require_wired_input(self, route: Route, body: Subgraph, fed: Sequence[str]) -> None:
        calls = [node.name for node in body if "PyFunc" in node.op and not route.batch]
        for name in (*map(producer_name, sorted(fed)), *calls) if derivations_in(body) else ():
            problem = (
                "gets its batches from Python, where they cannot be sharded from outside. Every "
                "rank would train on the same rows"
            )
            raise Unsplittable(name, problem, _OR_THE_API)

    def _propose(self, study: Study) -> Dict[str, bool]:
        """A sum moves twice the table. A gather moves the rows of all ranks."""
        proposal = {}
        for reduction in study.reductions:
            if reduction.slices:
                shape = variable_shape(study.subgraph, reduction.gradient.variable)
                gathered = study.touched_rows(reduction) * self._crew.size
                is_small = bool(shape) and 2 * (shape or [0])[0] <= gathered
                proposal[reduction.label] = is_small and reduction.slices.may_merge
        return proposal

    def _write(self, route: Route, study: Study) -> Prepared:
        crew, number = self._crew, next(_numbers)
        writers = {node.name for node in study.writers}
        updates = [u for u in marks.of(study.subgraph.graph).updates if u.made & writers]
        options = options_of(crew, study, updates) if route.trains else Options()
        written = sorted(study.effects.written_by(study.writers))

        def seed(name: str, apart: bool) -> int:
            topics = (crew.rank, number) if apart else written
            return crew.seed(self._session_name, name, topics)

        roles = find_roles(study) if crew.merger and route.trains else None
        recipe = Recipe(
            Wire(options.compression == "fp16", summing) if crew.size > 1 and not roles else None,
            {label for label, is_dense in self._dense.items() if is_dense and not roles},
            seed,
            options.accumulate,
            updates=updates if options.changes_rate else (),
            roles=roles,
        )
        applying = self._load(rewrite(f"din_parallel_{number}", study, recipe))
        accumulating = None
        if options.accumulate > 1:
            name = f"din_parallel_{number}_accumulating"
            accumulating = self._load(rewrite(name, study, recipe._replace(applies=False)))
        self._start_streams(study)
        notices.give(crew, study)
        if roles:
            notices.give_for_merging(crew, study, roles)
        if route.trains and not roles:
            crew.report.sparse_exchange.update(
                (str(r.gradient.variable), "dense" if self._dense[r.label] else "sparse")
                for r in study.reductions
                if r.slices
            )
        manifest = [*applying.manifest, *(f"a new value of {name}" for name in written)]
        manifest.append(str(options))
        return Prepared(
            options,
            applying,
            accumulating,
            tuple(reduction.gradient.values for reduction in study.reductions),
            fetches.describe(study),
            next((update.step for update in updates if update.step), None),
            study.stores.own_variables,
            study.operations(),
            GROUPS in study.doubts().values(),
            manifest,
            zlib.crc32(repr(manifest).encode()),
            roles,
        )

    def _load(self, written: ReplicaPlan) -> ReplicaPlan:
        self._replica.load(written.plan)
        self._replica.variables.restore(
            {
                name: empty
                for name, empty in written.accumulators.items()
                if name not in self._loaded
            }
        )
        self._loaded.update(written.accumulators)
        return written._replace(plan=written.plan.without_graphs())

    def _start_streams(self, study: Study) -> None:
        parcels = []
        for node in study.effects.random_ops:
            if node.name not in self._streams:
                self._streams.add(node.name)
                definition = node.operation.node_def
                start = rng.initial_state(definition)
                if not rng.is_seeded(definition):
                    start[1:] = [self._crew.seed(self._session_name, node.name, i) for i in (1, 2)]
                if study.survey.own(node.outputs[0]).form != SAME:
                    start[2] ^= self._crew.rank << 32
                parcels.append(Parcel(rng.stream_name(node.name), start))
        self._replica.variables.store(parcels)
