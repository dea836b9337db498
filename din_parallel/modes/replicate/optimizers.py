"""Finds the options of a step's optimizers, and checks that the step can have them."""

from typing import TYPE_CHECKING, Sequence, Set

import tensorflow.compat.v1 as tf

from din_parallel.compat.marks import Update
from din_parallel.config import Options
from din_parallel.graph.replicated.study import Study
from din_parallel.graph.subgraph import Unsplittable

if TYPE_CHECKING:
    from din_parallel.modes.replicate.crew import Crew


def options_of(crew: "Crew", study: Study, updates: Sequence[Update]) -> Options:
    """Raises `Unsplittable`."""
    claimed = [update for update in updates if update.options is not None]
    if not crew.is_automatic:
        _require_wrapped(study, _ops_of(updates) - _ops_of(claimed))
    wishes = {crew.options._replace(**update.options) for update in claimed} or {crew.options}
    if len(wishes) > 1:
        problem = "is in a step whose optimizers were given different options"
        raise Unsplittable(study.effects.main_op, problem, "Give them the same, or run them apart.")
    (options,) = wishes
    if options.changes_rate:
        _require_rates(study, updates)
    if options.accumulate > 1:
        _require_simple_update(study)
    return options


def _ops_of(updates: Sequence[Update]) -> Set[str]:
    return {name for update in updates for name in update.made}


def _trained(study: Study) -> Set[str]:
    """The variables that the step writes, and that are trainable or have a gradient in it."""
    trainable = study.subgraph.graph.get_collection(tf.GraphKeys.TRAINABLE_VARIABLES)
    names = {v.op.name for v in trainable} | {r.gradient.variable for r in study.reductions}
    return study.effects.written_by(study.writers) & names


def _require_wrapped(study: Study, unwrapped: Set[str]) -> None:
    for node in study.writers:
        if node.name in unwrapped:
            raise Unsplittable(
                node.name,
                "belongs to an optimizer that is not wrapped, so its gradients are not reduced",
                "Wrap it: `optimizer = din_parallel.DistributedOptimizer(optimizer)`.",
            )


def _require_rates(study: Study, updates: Sequence[Update]) -> None:
    consumers, written_by = study.subgraph.consumers, study.effects.written_by
    known = _ops_of([u for u in updates if any(consumers[rate] for rate in u.rates)])
    unscaled = _trained(study) - written_by(node for node in study.writers if node.name in known)
    for node in study.writers:
        if written_by([node]) & unscaled:
            raise Unsplittable(
                node.name,
                "is an update whose learning rate cannot be found, so it cannot be scaled",
                "Optimizers written by hand, and Keras's Nadam, hide it. Set the rate in the "
                "script, and leave out the scaling and the warm-up.",
            )


def _require_simple_update(study: Study) -> None:
    """Not if a gradient is part of another loss, or if the script accumulates by itself."""
    later = study.subgraph.descendants(
        user.name
        for reduction in study.reductions
        for user in study.subgraph.consumers[reduction.gradient.values]
        if user.name not in reduction.derivation.made
    )
    if later & study.survey.in_loss or not study.reductions or not _trained(study):
        problem = "is in a step that does not simply apply the gradients that it computes"
        raise Unsplittable(study.effects.main_op, problem, "Train without accumulation.")
