"""Says in words what replicas would do in a step: the output of `explain --mode replicate`."""

from typing import Iterator

from din_parallel.compat.seam import Run
from din_parallel.engine import shard_explanation
from din_parallel.engine.blame import outline, source_line
from din_parallel.graph.batch import as_array
from din_parallel.graph.replicated.aggregation import LOCAL, MEAN, ROWS, SAME, SUM
from din_parallel.graph.replicated.analysis import Analysis
from din_parallel.input.iterators import Iterators
from din_parallel.modes.replicate.planner import Planner
from din_parallel.modes.replicate.planning import Planning

_MEANINGS = {
    SAME: SAME,
    ROWS: "each rank's own rows",
    LOCAL: "not combined",
    SUM: "added up over the batches",
    MEAN: "averaged by rows",
}

OF_PORTED = (
    "The script calls hvd.init(), so each of N ranks would run its steps as written, as under "
    "horovodrun.\nOnly its own collectives reduce anything. A pipeline that is the same on all "
    "ranks is dealt by batch."
)


def describe_step(planning: Planning, planner: Planner, iterators: Iterators, run: Run) -> str:
    """Raises `Unsplittable` if the step would be refused."""
    reads, feeds = planning.reads, {name: as_array(value) for name, value in run.feeds.items()}
    pipeline = []
    if reads.nodes:
        pipeline = iterators.describe(reads, run.feeds)
        iterators.share(reads, run.feeds)
        read = iterators.read(reads, run.feeds)
        feeds.update(iterators.complete(reads, run.feeds, read, [read.status])[0])
    analysis = planner.analyse(planning, feeds, set())
    sharding = planner.sharding(planning, analysis, feeds)
    sharded = sharding.variables if sharding else set()
    divided, total = analysis.operations()
    rows = analysis.counter.rows(feeds)
    lines = [
        f"The first training step has {'no batch of' if rows is None else rows} rows. With N "
        "ranks it takes the next N such batches, one on each.",
        f"About {divided / (total or 1):.1%} of its arithmetic ({total:.2g} operations) is on a "
        "rank's own batch.",
    ]
    sections = {
        "Input": pipeline,
        "Gradients, averaged by rows before any clipping": list(_gradients(analysis)),
        shard_explanation.TITLE: [*shard_explanation.describe(planning.body, sharded, (2, 4, 8))],
        "Other variables that depend on the batch": list(_stores(analysis)),
        "Fetches": [
            f"{tensor}: {_meaning(analysis.aggregations.of(tensor))}  {_place(analysis, tensor)}"
            for tensor in analysis.subgraph.fetches
        ],
    }
    return "\n".join([*lines, *outline(sections)])


def _gradients(analysis: Analysis) -> Iterator[str]:
    for reduction in analysis.reductions:
        values = reduction.gradient.values
        elements = analysis.shapes.estimate(analysis.shapes[values].shape or ())
        size = f"{int(elements) * analysis.subgraph.dtype(values).size:,} bytes"
        what = f"sparse, about {size} from each rank at most" if reduction.slices else size
        yield f"{reduction.gradient.variable}: {what}  {_place(analysis, values)}"


def _stores(analysis: Analysis) -> Iterator[str]:
    for name, how in analysis.stores.of_batch.items():
        variable = min(analysis.effects.written_by([analysis.subgraph.nodes[name]]))
        special = {SAME: "each rank keeps its own", ROWS: "changed by all ranks' rows"}
        yield f"{variable}: {special.get(how) or _meaning(how)}  {_place(analysis, name)}"


def _meaning(aggregation: str) -> str:
    return _MEANINGS.get(aggregation, f"the {aggregation.lower()} over the batches")


def _place(analysis: Analysis, name: str) -> str:
    operation = analysis.subgraph.graph.get_operation_by_name(name.partition(":")[0])
    return source_line(operation) or "(no source line)"
