"""How `run`, `stool`, `launch` and the Hydra plugin start a run.

They resolve the config and take the snapshot here, with the functions that the flow's first two tasks call, so that
bad input is refused at once and needs no server. The flow then finds those steps done, as a retry does.
"""

import os
import socket
import threading
import time
from collections.abc import Callable, Sequence
from urllib.parse import urlsplit

from prefect_reprise.cli.flow_process import FlowProcess
from prefect_reprise.cli.follow import follow
from prefect_reprise.cli.output import Output
from prefect_reprise.remote.mirror import unlock_mirror
from prefect_reprise.tasks import control, external
from prefect_reprise.tasks.config.request import Request
from prefect_reprise.tasks.find import reprise_home
from prefect_reprise.tasks.pipeline import finish
from prefect_reprise.tasks.runs.add import add_elements
from prefect_reprise.tasks.runs.create import create_run
from prefect_reprise.tasks.runs.launch import plan_run
from prefect_reprise.tasks.runs.plan import RunPlan
from prefect_reprise.tasks.status.summary import has_live_flow, status
from prefect_reprise.tasks.status.values import label_of
from rank_runtime.errors import BadInput, RepriseError
from rank_runtime.record.binding import current_job_config
from rank_runtime.record.folder import RunFolder
from rank_runtime.record.ledger import Ledger, State
from rank_runtime.supervisor.external_ranks import ExternalRanks, serve_as_slot
from rank_runtime.supervisor.world import World, find_world

_MAX_NAMED = 20


def start(
    request: Request,
    output: Output,
    *,
    dry_run: bool,
    detach: bool,
    flow: FlowProcess | None = None,
    before_creating: Callable[[], None] = lambda: None,
    on_created: Callable[[RunFolder], None] = lambda _run: None,
) -> int:
    """Prepare the run and follow it to its end. Returns the command's exit code."""
    began = time.time()

    def create() -> RunFolder:
        plan = plan_run(request)
        if request.world and detach:
            raise BadInput("--detach: these ranks were started for the run, so they cannot leave it.")
        request.check_configs(plan.configs)
        before_creating()
        on_created(run := create_run(plan))
        unlock_mirror()
        output.say(f"Run {run.facts.run_id} is in {run.root}")
        return run

    if dry_run:
        from prefect_reprise.cli.dry_run import show_dry_run

        if not (request.world and request.world.rank):
            show_dry_run(request, output)
        return 0
    if request.world:
        return _act_as_rank(request.world, create, output)
    _check_server_is_reachable()
    flow = flow or FlowProcess()
    return follow(create(), output, since=began, detach=detach, flow=flow)


def start_derived(plan: Callable[[], RunPlan], output: Output, *, detach: bool) -> int:
    """Create a run from another, and follow it to its end. Returns the command's exit code."""
    _check_server_is_reachable()
    began, flow = time.time(), FlowProcess()
    run = create_run(plan())
    unlock_mirror()
    output.say(f"{'Rerun' if run.facts.rerun else 'Run'} {run.facts.run_id} is in {run.root}")
    return follow(run, output, since=began, detach=detach, flow=flow)


def add_and_follow(run: RunFolder, overrides: Sequence[str], output: Output, *, detach: bool) -> int:
    """Add elements. A run that was going on is left to itself, and one that had ended is followed."""
    began = time.time()
    added, ledger = add_elements(run, overrides), Ledger(run)
    for element in added[:_MAX_NAMED]:
        output.say(f"Added element {element} ({label_of(run, element)})")
    if rest := added[_MAX_NAMED:]:
        output.say(f"Added {len(rest):,} more.")
    if not added:
        output.say(f"Run {run.facts.run_id} has these values already.")

    def is_going_on() -> bool:
        ledger.refresh()
        is_waiting = any(ledger.state(each) is State.PENDING for each in run.elements if each < added.start)
        return bool(ledger.open_claims() or (is_waiting and ledger.working_allocations()))

    was_going_on = is_going_on()
    # A flow that is past its last step has not seen the new elements.
    while (
        added
        and has_live_flow(run, only_on_this_host=True)
        and not (is_going_on() or ledger.working_allocations())
    ):
        if ledger.run_state().is_final:
            break
        time.sleep(0.2)
    has_flow = has_live_flow(run, only_on_this_host=not was_going_on)
    if not added or (was_going_on and (has_flow or run.facts.submits_slurm_jobs)):
        if added and not has_flow:
            finish(run)  # Its jobs go on by themselves, and only more of them may be needed.
        output.result(status(run).as_json())
        return 0
    return follow(
        run, output, since=began, detach=detach or was_going_on, flow=None if has_flow else FlowProcess()
    )


def _check_server_is_reachable() -> None:
    """Refuse before a run folder is made. It opens a plain socket, since importing Prefect takes seconds."""
    url = urlsplit(os.environ.get("PREFECT_API_URL", ""))
    if url.hostname and not any(
        os.environ.get(name) for name in (f"{url.scheme}_proxy", f"{url.scheme.upper()}_PROXY")
    ):
        try:
            socket.create_connection(
                (url.hostname, url.port or (443 if url.scheme == "https" else 80)), 30
            ).close()
        except (OSError, ValueError) as error:
            raise RepriseError(
                f"The Prefect server at {url.geturl()} cannot be used: {error}. "
                "Check PREFECT_API_URL, or unset it to use a private server."
            ) from None


def resume_as_rank(run: RunFolder, overrides: Sequence[str], revived: Sequence[int], output: Output) -> int:
    """Go on with a run whose ranks torchrun, srun or mpirun had started."""
    size = current_job_config(Ledger(run)).scheduler.world_size
    world = find_world() or World(key=run.facts.run_id)
    if world.size != size:
        raise BadInput(
            f"Run {run.facts.run_id} ran on {size} ranks that torchrun, srun or mpirun had started. "
            "Start `reprise resume` in the same way."
        )

    def resume() -> RunFolder:
        control.resume(run, overrides, revived)
        return run

    return _act_as_rank(world, resume, output)


def _act_as_rank(world: World, prepare: Callable[[], RunFolder], output: Output) -> int:
    """Serve as one of the ranks that a launcher has started.

    Only rank 0 prepares the run and prints, and all exit with its code.
    """
    contact = reprise_home() / "worlds" / f"{world.key}.json"
    if world.rank:
        return serve_as_slot(world, contact)
    ranks, began, exit_code = ExternalRanks(world, contact), time.time(), 1
    threading.Thread(target=serve_as_slot, args=(world, contact), daemon=True).start()
    try:
        run = prepare()
        external.run_without_flow(run, ranks)
        exit_code = follow(run, output, since=began, detach=False, flow=None)
    except RepriseError as error:
        exit_code = output.refuse(error)  # Now, since launchers kill all ranks once one has failed.
    finally:
        ranks.send_exit_code(exit_code)
    return exit_code
