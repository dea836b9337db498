"""Writes a partition out as a plan: copies of the script's ops, with conversions between them."""

from __future__ import annotations

import tensorflow.compat.v1 as tf

from din_parallel.graph import dims, ops
from din_parallel.graph.builder import Builder, Output, set_attr
from din_parallel.graph.cost import divided_share
from din_parallel.graph.effects import Effects
from din_parallel.graph.exchange import Exchange
from din_parallel.graph.flow import Guard
from din_parallel.graph.layouts import SUMMED, WHOLE, Layout, Partial, Rows, Sizes, serves_as
from din_parallel.graph.local import Local
from din_parallel.graph.partition import Partition, can_travel
from din_parallel.graph.plan import Fetch, Plan, Probe, Program
from din_parallel.graph.sparse import exchange_rows
from din_parallel.graph.subgraph import Node

_COLOCATED = b"loc:@"


def rewrite(name: str, partition: Partition, effects: Effects, trust_shapes: bool = True) -> Plan:
    """Without `trust_shapes`, variables need not have the shapes that they were declared with."""
    return _Rewriter(name, partition, effects, trust_shapes).plan()


class _Rewriter:
    def __init__(
        self, name: str, partition: Partition, effects: Effects, trust_shapes: bool
    ) -> None:
        self._trust_shapes = trust_shapes
        self._name = name
        self._partition = partition
        self._effects = effects
        self._subgraph = partition.subgraph
        self._flow = partition.flow
        self._shapes = partition.shapes
        self._builder = Builder(name, self._flow.parallel_iterations)
        self._local = Local(self._builder)
        self._exchange = Exchange(self._builder, self._local)
        self._variables = tf.GraphDef()
        self._converted: dict[tuple[str, Layout], Output] = {}
        self._row_inputs: dict[str, str] = {}
        self._whole_inputs: dict[str, str] = {}
        self._probes: list[Probe] = []
        self._exchanged: list[str] = []

    def plan(self) -> Plan:
        subgraph = self._subgraph
        for block in self._flow.blocks:
            for node in block.nodes:
                self._copy(node)
        fetches = [self._fetch(tensor) for tensor in subgraph.fetches]
        for tensor, fetch in zip(subgraph.fetches, fetches):
            sources = subgraph.ancestry(subgraph.producers([tensor]))
            if can_travel(subgraph.dtype(tensor)) and not self._effects.written_by(sources):
                self._probes.append(Probe((tensor,), (fetch,)))
        stopwatch = self._exchange.finish()
        collectives = [self._exchange.last] if self._exchange.last else []
        versions = subgraph.graph.graph_def_versions
        self._builder.graph_def.versions.CopyFrom(versions)
        self._variables.versions.CopyFrom(versions)
        trial_nodes = subgraph.ancestry(subgraph.producers(self._exchanged))
        return Plan(
            name=self._name,
            graph_def=self._builder.graph_def.SerializeToString(),
            variables=self._variables.SerializeToString(),
            batch=self._partition.batch,
            row_inputs=self._row_inputs,
            whole_inputs=self._whole_inputs,
            share_input=self._local.input.name,
            step=Program(fetches, [*map(self._copy_name, subgraph.targets), *collectives]),
            trial=Program([f for probe in self._probes for f in probe.fetches], collectives),
            probes=self._probes,
            trial_writes=sorted(self._effects.written_by(trial_nodes)),
            has_collectives=bool(collectives),
            divided_share=divided_share(self._partition),
            stopwatch=stopwatch.name if stopwatch else None,
        )

    def _fetch(self, tensor: str) -> Fetch:
        layout = self._partition.fetched_layout(tensor)
        return Fetch(self._get(tensor, layout).name, getattr(layout, "axis", None))

    def _copy_name(self, name: str) -> str:
        # Variables are shared with the runs that are not split.
        return name if self._subgraph.nodes[name].op in ops.VARIABLES else f"{self._name}/{name}"

    def _copy(self, node: Node) -> None:
        definition = tf.NodeDef()
        definition.CopyFrom(node.operation.node_def)
        del definition.input[:]
        self._drop_hints(definition)
        if node.op in ops.VARIABLES:
            definition.attr.pop("_class", None)
            self._variables.node.add().CopyFrom(definition)
            return
        decision = self._partition.decisions[node.name]
        inputs = [self._get(tensor, want) for tensor, want in zip(node.inputs, decision.inputs)]
        if node.op in ops.ADDING_SCATTERS and isinstance(decision.inputs[1], Rows):
            inputs[1:] = self._exchange_update(node, *inputs[1:])
        name = definition.name = self._copy_name(node.name)
        self._adapt_attrs(node, definition)
        controls = [self._copy_name(control) for control in node.controls]
        if node.op in ops.PRINTING:
            inputs[0] = self._print_once(definition, inputs[0], controls)
        elif node.op == "Mean" and decision.outputs[0] == SUMMED:
            definition.name = self._builder.fresh_name("Mean")
            self._local.weighted(inputs[0]._replace(name=f"{definition.name}:0"), name)
        definition.input.extend([x.name for x in inputs] + [f"^{name}" for name in controls])
        self._builder.graph_def.node.add().CopyFrom(definition)

    def _drop_hints(self, definition: tf.NodeDef) -> None:
        definition.attr.pop("_output_shapes", None)
        groups = definition.attr.pop("_class", None)
        for group in groups.list.s if groups else ():
            other = group[len(_COLOCATED) :].decode()
            if other in self._subgraph.nodes:
                copy = _COLOCATED + self._copy_name(other).encode()
                definition.attr["_class"].list.s.append(copy)

    def _adapt_attrs(self, node: Node, definition: tf.NodeDef) -> None:
        signature = self._shapes.signatures[node.name]
        for key, value in signature.attrs.items() if signature else ():
            set_attr(definition, key, value)
        if node.op == "Squeeze" and signature and signature.attrs.get("squeeze_dims") == []:
            definition.op = "Identity"
            del definition.attr["squeeze_dims"]
        if node.kind == "Enter":
            set_attr(definition, "frame_name", self._builder.frame_name(node.attr("frame_name")))
        # A shape in an attribute may have the batch size baked in.
        key, layout = "shape", None
        if node.op in ("EnsureShape", "PlaceholderWithDefault"):
            layout = self._partition.layouts[node.outputs[0]]
        elif node.op in ("TensorArrayGatherV3", "TensorArrayV3"):
            handle = node.outputs[0] if node.op == "TensorArrayV3" else node.inputs[0]
            key, layout = (
                "element_shape",
                self._partition.cells.get(self._shapes[handle].cell or ""),
            )
        if isinstance(layout, Rows) and definition.attr[key].shape.dim:
            definition.attr[key].shape.dim[layout.axis].size = -1

    def _print_once(self, definition: tf.NodeDef, first: Output, controls: list[str]) -> Output:
        """Put a print op in a branch that only rank 0 takes. Returns its new first input."""
        build = self._builder
        silent = build.op("Switch", first, self._local.speaks, after=controls)
        name, definition.name = definition.name, build.fresh_name(definition.op)
        spoken = build.op("Identity", silent.sibling(1), after=[definition.name])
        build.op("Merge", silent, spoken, N=2, name=name)
        return silent.sibling(1)

    def _exchange_update(self, node: Node, indices: Output, rows: Output) -> list[Output]:
        variable, index_info, _ = self._shapes.inputs(node)
        shape = (self._shapes.content(variable.cell) if variable.cell else variable).shape or ()
        sizes = [size for size in shape if isinstance(size, int)]
        known = self._trust_shapes and sizes and len(sizes) == len(shape)
        dense_shape = (
            sizes if known and sizes[0] <= self._estimate_elements(node.inputs[1]) else None
        )
        guard = frozenset().union(*map(self._flow.guard, node.inputs[1:]))
        rank = len(index_info.shape or ())
        exchanged = exchange_rows(
            self._builder, self._exchange, indices, rows, rank, dense_shape, guard
        )
        self._note_exchange(node.inputs[1:], list(exchanged), guard)
        return list(exchanged)

    def _estimate_elements(self, tensor: str) -> float:
        layout = self._partition.layouts[tensor]
        if isinstance(layout, Rows) and len(layout.order) > 1:
            return sum(self._shapes.estimate([count, size or 1]) for count, size in layout.order)
        return self._shapes.estimate(self._shapes[tensor].shape or ())

    def _note_exchange(self, originals: list[str], results: list[Output], guard: Guard) -> None:
        self._exchanged += originals
        if not guard:
            self._probes.append(Probe(tuple(originals), tuple(Fetch(x.name) for x in results)))

    def _get(self, tensor: str, want: Layout) -> Output:
        """A tensor of the script's graph, in the given layout."""
        have = self._partition.layouts[tensor]
        want = have if serves_as(have, want) else want
        if (tensor, want) not in self._converted:
            if tensor in self._subgraph.feeds and want in (have, WHOLE):
                result = self._feed(tensor, want)
            elif want == have:
                name, index = tensor.rsplit(":", 1)
                dtype = self._subgraph.dtype(tensor).base_dtype
                result = Output(f"{self._copy_name(name)}:{index}", dtype, self._flow.frame(tensor))
            elif want == WHOLE:
                result = self._make_whole(tensor, have)
            else:
                result = self._make_local(tensor, want)
            self._converted[tensor, want] = result
        return self._converted[tensor, want]

    def _feed(self, tensor: str, layout: Layout) -> Output:
        shape = self._subgraph.static_shape(tensor)
        if isinstance(layout, Rows) and shape:
            shape[layout.axis] = None
        placeholder = self._builder.placeholder(self._subgraph.dtype(tensor).base_dtype, shape)
        inputs = self._whole_inputs if layout == WHOLE else self._row_inputs
        inputs[tensor] = placeholder.name
        return placeholder

    def _make_whole(self, tensor: str, have: Layout) -> Output:
        own = self._get(tensor, have)
        shape = self._shapes[tensor].shape
        if isinstance(have, Sizes):
            return self._local.whole_sizes(own, have, scalar=shape == ())
        guard = self._flow.guard(tensor)
        if isinstance(have, Partial):
            whole = self._exchange.reduce(own, have.reduction, guard)
        else:
            assert isinstance(have, Rows)
            whole = self._exchange.join(own, have.axis, len(shape or ()), guard)
        self._note_exchange([tensor], [whole], guard)
        return whole

    def _make_local(self, tensor: str, want: Layout) -> Output:
        whole = self._get(tensor, WHOLE)
        if isinstance(want, Sizes):
            return self._local.own_sizes(whole, want, scalar=self._shapes[tensor].shape == ())
        if isinstance(want, Rows):
            shape = self._shapes[tensor].shape
            fits = shape is not None and dims.has_batch(shape[want.axis])
            return self._local.own_rows(whole, want.axis, check=not fits)
        return self._local.own_term(whole)
