"""Carries out a plan in a run folder: the preflight, the work here or on a cluster, the report."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from feint.audit.cluster import connected, run_on_cluster
from feint.audit.engagement import Engagement
from feint.audit.plan import Plan
from feint.audit.request import Request
from feint.audit.run import Run
from feint.audit.runner import Runner, pending_spans
from feint.audit.store import Store, open_store
from feint.core.console import note, progress
from feint.engine.line import Allowance
from feint.engine.oracle import REPEATS


def execute(request: Request, plan: Plan, folder: Path) -> Run:
    engagements, options = [Engagement(plan, victim) for victim in plan.victims], plan.options
    with contextlib.ExitStack() as stack:
        for remote in (victim.remote for victim in plan.victims if victim.remote):
            stack.callback(remote.close)
        spread = options.workers or options.ray
        ray = stack.enter_context(connected(options.ray, options.workers)) if spread else None
        store = stack.enter_context(open_store(folder, plan.manifest()))
        if store.done:
            note(f"Resuming: {len(store.done)} of {plan.rows} rows are finished.")
        if len(store.done) < plan.rows:
            cap = options.max_total_queries
            allowance = None if cap is None else Allowance(cap - store.spent)
            _announce(plan, store)
            _preflight(engagements, store, allowance)
            store.show(stack.enter_context(progress()), plan.rows)
            if ray:
                run_on_cluster(ray, request, engagements, store, allowance)
            else:
                runner = Runner(engagements, store)
                for places in pending_spans(plan, store.done, allowance):
                    runner.run(places)
    return Run.open(folder)


def _announce(plan: Plan, store: Store) -> None:
    """Whoever runs an endpoint should know what it may be sent before anything is."""
    rows, options = plan.rows - len(store.done), plan.options
    for victim in plan.victims:
        if victim.remote:
            images = rows // len(plan.victims) * (options.queries + REPEATS + 2) + 100
            cap = options.max_total_queries
            note(
                f"{victim.name} may be sent {images:,} images if every budget is spent, in at most "
                f"{victim.remote.requests(images):,} requests with all retries. A model that "
                f"answers at random can take up to {REPEATS} more for each to confirm. "
                + ("--max-total-queries sets a cap." if cap is None else f"The cap is {cap:,}.")
            )


def _preflight(
    engagements: Sequence[Engagement], store: Store, allowance: Allowance | None
) -> None:
    found = dict(store.manifest.get("preflight", {}))
    for engagement in engagements:
        engagement.line.purse, name = allowance, engagement.victim.name
        found[name] = engagement.preflight(store, found.get(name))
    for engagement in engagements:
        engagement.prepare()
    findings = [text for one in engagements for text in one.diagnosis.findings]
    for text in findings + engagements[0].choices():
        note(text)
    store.begin(
        preflight=found,
        findings=findings,
        class_names={one.victim.name: one.titles() for one in engagements},
    )
