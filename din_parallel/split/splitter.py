"""Plans a session's runs, tries the plans, and takes the split steps."""

import itertools
import traceback
import weakref
from typing import TYPE_CHECKING, Any, List, Optional

import numpy as np

from din_parallel.compat.seam import Run
from din_parallel.errors import ToolkitError
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan, deal
from din_parallel.graph.planner import make_plan
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.split.messages import CloseSession
from din_parallel.split.mirror import Mirror
from din_parallel.split.replica import Replica
from din_parallel.split.route import Route
from din_parallel.split.step import Stepper
from din_parallel.split.team import Team
from din_parallel.split.trial import BadFeeds, Trial

if TYPE_CHECKING:
    from din_parallel.split.chief import Chief

# One trial may fail by rounding alone, where a ReLU or a maximum flips.
_FAILURES_TO_REJECT = 3
_POOR_SHARE = 0.5
OUR_FAULT = "That is a fault of din-parallel: please report it."
_session_numbers = itertools.count()
# Horovod matches collectives by name across all sessions.
_plan_numbers = itertools.count()


class NotSplit(Exception):
    """This run must execute on rank 0. With no obstacle, that says nothing about the next."""

    def __init__(
        self, obstacle: Optional[Unsplittable] = None, expects_error: bool = False
    ) -> None:
        super().__init__(obstacle)
        self.expects_error = expects_error
        self.obstacle = obstacle


class Splitter:
    def __init__(self, team: Team, replica: Replica, config: bytes, chief: "Chief") -> None:
        number = next(_session_numbers)
        self._team = team
        self._config = config
        self._chief = chief
        self._report = report = chief.report
        self._replica = replica
        self._stepper = Stepper(number, team, self._replica, report)
        self.mirror = Mirror(number, team, self._replica.variables, report)
        self.close = weakref.finalize(self, team.post, CloseSession(number))
        # The script's own exit handlers may still train.
        self.close.atexit = False  # type: ignore[misc]

    def run(self, route: Route, run: Run) -> List[Any]:
        if route.obstacle:
            raise NotSplit(route.obstacle)
        return self._team.take_turn(lambda: self._step(route, run))

    def _step(self, route: Route, run: Run) -> List[Any]:
        feeds = {name: np.asarray(value) for name, value in run.feeds.items()}
        plan = route.plan_for(feeds) or self._plan(route, feeds)
        rows = plan.batch.rows(feeds)
        if not rows:
            raise NotSplit
        self._send_variables(route)
        if route.notice_resizing(self.mirror.shapes):
            return self._step(route, run)
        if plan.name in route.on_trial:
            with self._report.timing("planning"):
                self._try(route, plan, feeds, rows)
            self._send_variables(route)
        try:
            values = self._stepper.run(plan, feeds, options=run.options, metadata=run.metadata)
        except BaseException:
            # As on one device, a failed step is not atomic. Ranks may have got unequally far.
            self.mirror.written(route.writes)
            raise
        if route.writes:
            with self._report.timing("variables"):
                self.mirror.audit(route.reads)
        counts = [share.rows * share.active for share in deal(rows, self._team.size)]
        self._report.count_split(route.effects.trains, counts)
        return values

    def _plan(self, route: Route, feeds: Feeds) -> Plan:
        arrays = [value for value in feeds.values() if value.ndim]
        if arrays and not any(value.size for value in arrays):
            raise NotSplit
        name = f"din_parallel_{next(_plan_numbers)}"
        with self._report.timing("planning"):
            try:
                plan = make_plan(
                    name,
                    route.subgraph,
                    route.effects,
                    feeds,
                    bool(route.plans),
                    route.trust_shapes,
                )
                for failure in self._stepper.load(plan, self._config):
                    raise _unloadable(route, failure.rank, failure.message)
            except Unsplittable as obstacle:
                route.obstacle = obstacle
            except ToolkitError:
                raise
            except Exception:
                # The script must not take this for an error of its own, and carry on.
                problem = f"could not be planned for:\n{traceback.format_exc().rstrip()}"
                route.obstacle = Unsplittable(route.effects.main_op, problem, OUR_FAULT)
        if route.obstacle:
            raise NotSplit(route.obstacle)
        plan = plan.without_graphs()
        if route.effects.trains and not route.plans and plan.divided_share < _POOR_SHARE:
            self._warn_of_little_gain(plan.divided_share)
        route.plans.append(plan)
        route.on_trial[plan.name] = 0
        return plan

    def _warn_of_little_gain(self, share: float) -> None:
        gain = 1 / (1 - share + share / self._team.size)
        self._chief.warn_once(
            f"only about {share:.0%} of a training step's arithmetic can be divided, so "
            f"{self._team.size} ranks gain at most {gain:.2f}x. The result is still exact."
        )

    def _send_variables(self, route: Route) -> None:
        with self._report.timing("variables"):
            self.mirror.send(route.reads)

    def _try(self, route: Route, plan: Plan, feeds: Feeds, rows: int) -> None:
        trial = Trial(plan, route, self._replica, self._stepper, self.mirror)
        try:
            objection = trial.objection(feeds, self._team.size)
        except BadFeeds:
            raise NotSplit(expects_error=True) from None
        if objection is None:
            # A batch that only rank 0 had a row of has tested little.
            if rows > 1:
                del route.on_trial[plan.name]
            return
        route.on_trial[plan.name] += 1
        if route.on_trial[plan.name] >= _FAILURES_TO_REJECT:
            route.obstacle = objection
        raise NotSplit(route.obstacle)


def _unloadable(route: Route, rank: int, message: str) -> Unsplittable:
    last_line = message.strip().splitlines()[-1]
    named = [node.name for node in route.subgraph if f"'{node.op}'" in message]
    return Unsplittable(
        named[0] if named else route.effects.main_op,
        f"cannot be loaded on rank {rank} ({last_line})",
        "Workers have TensorFlow's own ops, but none from a library that the script loads.",
    )
