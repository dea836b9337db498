"""Plans a session's runs, tries the plans, and takes the split steps."""

import contextlib
import itertools
import traceback
import weakref
from typing import TYPE_CHECKING, Any, Callable, Dict, Iterator, List, Optional

import tensorflow.compat.v1 as tf

from din_parallel.compat.seam import Run
from din_parallel.engine.report import most_gain
from din_parallel.engine.variables import as_array
from din_parallel.errors import OUR_FAULT, ToolkitError
from din_parallel.graph.batch import Feeds
from din_parallel.graph.plan import Plan
from din_parallel.graph.planner import POOR_SHARE, make_plan
from din_parallel.graph.subgraph import Unsplittable
from din_parallel.modes.split.double_step import StepTest
from din_parallel.modes.split.messages import CloseSession
from din_parallel.modes.split.mirror import Mirror
from din_parallel.modes.split.replica import SplitReplica
from din_parallel.modes.split.route import Route
from din_parallel.modes.split.step import Stepper
from din_parallel.modes.split.team import Team
from din_parallel.modes.split.trial import BadFeeds, Trial
from din_parallel.modes.split.verification import FAILURES_IN_A_ROW, Verification

if TYPE_CHECKING:
    from din_parallel.modes.split.chief import Chief

_session_numbers = itertools.count()
# Horovod matches collectives by name across all sessions.
_plan_numbers = itertools.count()


class NotSplit(Exception):
    """This run must execute on rank 0. With no obstacle, that says nothing about the next."""

    def __init__(
        self, obstacle: Optional[Unsplittable] = None, expects_error: Optional[str] = None
    ) -> None:
        super().__init__(obstacle)
        self.expects_error = expects_error
        self.obstacle = obstacle


@contextlib.contextmanager
def our_faults(route: Route) -> Iterator[None]:
    """Turn a failure to plan into the route's obstacle."""
    try:
        yield
    except Unsplittable as obstacle:
        route.obstacle = obstacle
    except ToolkitError:
        raise
    except Exception:
        # The script must not take this for an error of its own, and carry on.
        problem = f"could not be planned for:\n{traceback.format_exc().rstrip()}"
        route.obstacle = Unsplittable(route.effects.main_op, problem, OUR_FAULT)


def plan_route(route: Route, feeds: Feeds) -> Plan:
    """Raises `NotSplit`."""
    arrays = [value for value in feeds.values() if value.ndim]
    if arrays and not any(value.size for value in arrays):
        raise NotSplit
    stages = route.stages
    with our_faults(route):
        return make_plan(
            f"din_parallel_{next(_plan_numbers)}",
            route.subgraph,
            route.effects,
            feeds,
            bool(route.plans),
            route.trust_shapes,
            [part for part in (stages.before, stages.after) if part] if stages else [],
        )
    raise NotSplit(route.obstacle)


class Splitter:
    def __init__(self, team: Team, replica: SplitReplica, config: bytes, chief: "Chief") -> None:
        number = next(_session_numbers)
        self._team = team
        self._config = config
        self._chief = chief
        self._report = report = chief.report
        self._replica = replica
        self._stepper = Stepper(number, team, self._replica, report, chief.balance)
        self.mirror = Mirror(number, team, self._replica.variables, report)
        self._step_tests: Dict[str, StepTest] = {}
        self._most_rows = 2
        self.close = weakref.finalize(self, team.post, CloseSession(number))
        # The script's own exit handlers may still train.
        self.close.atexit = False  # type: ignore[misc]

    def run(self, route: Route, run: Run) -> List[Any]:
        if route.obstacle:
            raise NotSplit(route.obstacle)
        with self._chief.undisturbed():
            return self._team.take_turn(lambda: self._step(route, run))

    def _step(self, route: Route, run: Run) -> List[Any]:
        feeds = {name: as_array(value) for name, value in run.feeds.items()}
        plan = route.plan_for(feeds) or self._plan(route, feeds)
        rows = plan.batch.rows(feeds)
        if not rows:
            raise NotSplit
        self._send_variables(route)
        if route.notice_resizing(self.mirror.shapes):
            return self._step(route, run)
        verification = self._chief.verification if route.trains else None

        def split_step() -> List[Any]:
            self._send_variables(route)
            return self._stepper.run(
                plan, feeds, False, run.options, run.metadata, local_rng=not verification
            )

        if plan.name in route.on_trial and not verification:
            with self._report.timing("planning"):
                self._try(route, plan, feeds, rows)
        try:
            if verification:
                values = self._verify(verification, route, plan, feeds, split_step)
            else:
                values = split_step()
        except BaseException:
            # As on one device, a failed step is not atomic. Ranks may have got unequally far.
            self.mirror.written(route.writes)
            raise
        if route.writes:
            with self._report.timing("variables"):
                self.mirror.audit(route.reads)
        self._count(route, plan, rows)
        return values

    def _count(self, route: Route, plan: Plan, rows: int) -> None:
        self._report.count_split(route.trains, self._stepper.rows_dealt)
        if not route.trains:
            return
        work = plan.work.for_rows(rows)
        self._report.count_operations(work.divided * (rows > 1), work.total)
        if work.share < POOR_SHARE and rows >= self._most_rows:
            gain = most_gain(work.share, self._team.size)
            self._chief.warn_once(
                f"only about {work.share:.0%} of a training step's arithmetic can be divided, so "
                f"{self._team.size} ranks gain at most {gain:.2f}x. The result is still exact. "
                "`din-parallel explain` shows why.",
                topic="little gain",
            )
        # A short last batch says little about the run.
        self._most_rows = max(rows, self._most_rows)

    def _plan(self, route: Route, feeds: Feeds) -> Plan:
        with self._report.timing("planning"):
            plan = plan_route(route, feeds)
            with our_faults(route):
                for failure in self._stepper.load(plan, self._config):
                    raise _unloadable(route, failure.rank, failure.message)
        if route.obstacle:
            raise NotSplit(route.obstacle)
        plan = plan.without_graphs()
        route.plans.append(plan)
        route.on_trial[plan.name] = 0
        return plan

    def _verify(
        self,
        verification: Verification,
        route: Route,
        plan: Plan,
        feeds: Feeds,
        split_step: Callable[[], List[Any]],
    ) -> List[Any]:
        if plan.name not in self._step_tests:
            trial = Trial(plan, route, self._replica, self._stepper, self.mirror)
            self._step_tests[plan.name] = StepTest(plan, route, self._replica, trial, self._report)
        test = self._step_tests[plan.name]
        try:
            values, findings = test.run(feeds, split_step, verification.rtol)
        except BadFeeds as error:
            raise NotSplit(expects_error=str(error)) from None
        except tf.errors.OpError as error:
            verification.fail(f"a step fails only when split ({error.message.splitlines()[0]})")
            raise NotSplit from None
        verification.record(findings, (plan.batch.rows(feeds) or 0) > 1 and plan.divided_share > 0)
        return values

    def _send_variables(self, route: Route) -> None:
        with self._report.timing("variables"):
            self.mirror.send(route.reads)

    def _try(self, route: Route, plan: Plan, feeds: Feeds, rows: int) -> None:
        trial = Trial(plan, route, self._replica, self._stepper, self.mirror)
        try:
            objection = trial.objection(feeds, self._team.size)
        except BadFeeds as error:
            raise NotSplit(expects_error=str(error)) from None
        if objection is None:
            # A batch that only rank 0 had a row of has tested little.
            if rows > 1:
                del route.on_trial[plan.name]
            return
        route.on_trial[plan.name] += 1
        if route.on_trial[plan.name] >= FAILURES_IN_A_ROW:
            route.obstacle = objection
        raise NotSplit(route.obstacle)


def _unloadable(route: Route, rank: int, message: str) -> Unsplittable:
    last_line = message.strip().splitlines()[-1]
    named = [node.name for node in route.subgraph if f"'{node.op}'" in message]
    return Unsplittable(
        named[0] if named else route.effects.main_op,
        f"cannot be loaded on rank {rank} ({last_line})",
        "Put the op's library at the same path on every host.",
    )
