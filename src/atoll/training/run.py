"""A training run on one island, from start to finish: create or join the run, train, export, and summarize."""

import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import asdict, replace
from functools import partial
from typing import Any

import msgspec
import torch

from atoll.checkpoint.uploader import Uploader
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core.device import pick_device, release_memory
from atoll.core.errors import AtollError, Float16Overflow, Stopped, describe_failure
from atoll.core.memory_limit import enforce_memory_limit
from atoll.core.progress import ProgressDisplay
from atoll.diagnose.failure_classes import classify
from atoll.diagnose.report.write import write_final_page
from atoll.net.collectives.nccl import gpu_id
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.join_service import JoinService
from atoll.net.membership.state_machine import new_id
from atoll.net.messages import Member
from atoll.shipping.upload import HubRepo
from atoll.training.artifacts.base_weights import OpenBaseWeights
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.artifacts.export import export_final
from atoll.training.artifacts.shipping import ship
from atoll.training.artifacts.uploads import uploading
from atoll.training.elastic.agent import ElasticAgent
from atoll.training.elastic.bootstrap import Bootstrap
from atoll.training.elastic.create_run import create_run
from atoll.training.elastic.join import join, join_local_island
from atoll.training.elastic.state_sender import StateSender
from atoll.training.executors.sharded.launched_ranks import run_as_worker_rank
from atoll.training.executors.sharded.options import check_shapes
from atoll.training.executors.sharded.rank_info import launched_rank
from atoll.training.executors.sharded.rank_zero import run_as_rank_zero
from atoll.training.executors.sharded.world import World
from atoll.training.held_out_metrics import MetricEvaluator
from atoll.training.launch.launcher import Launcher
from atoll.training.parts import training_parts
from atoll.training.pool.agent import PoolAgent
from atoll.training.pool.checkpoints import PoolCheckpoints
from atoll.training.pool.state import PoolState
from atoll.training.result import TrainResult, trained_folder
from atoll.training.sample import generate_first_sample, generate_sample
from atoll.training.state import TrainState
from atoll.training.summary import summarize
from atoll.training.summary_metrics import store_summary
from atoll.training.task import TrainingTask
from atoll.training.telemetry.logger import RunLogger
from atoll.training.telemetry.monitor import HealthMonitor
from atoll.training.telemetry.recorder import TimingRecorder
from atoll.training.telemetry.step_timer import StepTimer
from atoll.training.telemetry.telemetry import Telemetry
from atoll.training.telemetry.trackers import require_trackers


def run(config: TrainConfig, launcher: Launcher | None = None, task: TrainingTask | None = None) -> TrainResult:
    """Train as this machine's only island, or as the first that a `launcher` has started."""
    rank_info = launched_rank(config)
    if rank_info and rank_info.rank:
        return run_as_worker_rank(config, rank_info)
    launcher = launcher or Launcher()
    return run_as_rank_zero(config, launcher, partial(_run, config, launcher, task or TrainingTask()))


def run_secondary(config: TrainConfig, launcher: Launcher, task: TrainingTask) -> None:
    """Train as one of the further islands that a launcher has started. The first island exports the model."""
    run_as_rank_zero(config, launcher, partial(_run_secondary, config, launcher, task))


def run_island(options: dict[str, Any], launcher: Launcher) -> dict[str, Any] | None:
    """The `IslandProgram` of `train --islands`."""
    config = make(TrainConfig, options)
    if launcher.index:
        run_secondary(config, launcher, TrainingTask())
        return None
    return asdict(run(config, launcher))


def _run(config: TrainConfig, launcher: Launcher, task: TrainingTask, world: World | None) -> TrainResult:
    require_trackers(config)
    if not config.join:
        check_shapes(config)
    repo = HubRepo(config) if config.push_to_hub else None
    # A hub that is down must not end a run whose island is restarted.
    checked_repo = None if launcher.restarted else repo
    if checked_repo:
        checked_repo.check()
    device = world.device if world else pick_device(config.device)
    logger = RunLogger(ProgressDisplay())
    with _explain_failures(device, task.memory_advice), ExitStack() as stack:
        stack.callback(logger.close)
        task.open(stack)
        if config.join:
            bootstrap = join(config, logger, stack, task)
        else:
            bootstrap = create_run(config, launcher.secret, logger, stack, task)
        # However the run ends: after the recorder has closed, and while the folder is still held.
        stack.callback(write_final_page, bootstrap.folder.path, logger.event)
        if checked_repo:
            checked_repo.create()
        base_weights = OpenBaseWeights(bootstrap.job, stack)
        # The last upload goes on during the export, and its failure is reported after it.
        uploader = stack.enter_context(uploading(bootstrap.job, bootstrap.folder, logger, launcher.stop))
        _train(bootstrap, launcher, logger, device, world, task, uploader)
        # The export's model takes the place of the training state.
        release_memory()
        job = bootstrap.job
        folder = bootstrap.folder
        exported = export_final(folder, job.config, base_weights, partial(logger.event, "warning"))
        logger.event("exported", f"Wrote {trained_folder(folder.path)}.")
        result = summarize(job, folder, exported, logger)
        if config.sample:
            result = replace(result, first_sample=generate_first_sample(job, folder, device))
            result = replace(result, sample=generate_sample(job, folder, device))
        store_summary(result, job, folder)
    url = ship(folder, exported.step, config.trust_remote_code, repo, logger.display.say)
    return replace(result, hub_url=url)


def _run_secondary(config: TrainConfig, launcher: Launcher, task: TrainingTask, world: World | None) -> None:
    device = world.device if world else pick_device(config.device, launcher.index)
    logger = RunLogger(ProgressDisplay(quiet=True))
    with _explain_failures(device, task.memory_advice), ExitStack() as stack:
        stack.callback(logger.close)
        task.open(stack)
        bootstrap = join_local_island(launcher.wait_for_run_description(), launcher.index, logger, stack, task)
        uploader = stack.enter_context(uploading(bootstrap.job, bootstrap.folder, logger, launcher.stop))
        _train(bootstrap, launcher, logger, device, world, task, uploader)


@contextmanager
def _explain_failures(device: torch.device, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AtollError(f"The run cannot go on: {error}. Once that is fixed, the same command resumes.") from error
    except (RuntimeError, MemoryError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if classify(describe_failure(error)).kind != "out_of_memory":
            raise
        raise AtollError(f"{device} ran out of memory. {advice}") from error


def _train(
    bootstrap: Bootstrap,
    launcher: Launcher,
    logger: RunLogger,
    device: torch.device,
    world: World | None,
    task: TrainingTask,
    uploader: Uploader | None,
) -> None:
    compute_device = device
    device = torch.device("cpu") if world else device  # A sharded island exchanges from files.
    config = bootstrap.job.config
    min_islands = 1 if launcher.restarted else bootstrap.min_islands
    fleet = _make_fleet(bootstrap, launcher, logger, device, min_islands)
    launcher.attach(bootstrap, fleet, logger)
    logger.on_metrics = launcher.on_metrics
    with ExitStack() as after_leaving, ExitStack() as stack:
        # Connect before the model is loaded, so that the others know that this island is coming.
        may_have_peers = min_islands == 1 and bootstrap.connections.address is not None
        stack.enter_context(fleet.open(bootstrap.job.key, gather=may_have_peers))
        recorder = stack.enter_context(TimingRecorder(bootstrap.folder, fleet, logger))
        learner, sizing, summary = task.build(bootstrap.job, device, bootstrap.folder.path, world)
        logger.event("loaded", summary, **asdict(sizing))
        state = (PoolState if config.pool else TrainState)(
            bootstrap.job, bootstrap.folder, logger, device, learner, sizing
        )
        # Where QLoRA spends time to save memory, freed memory must not pile up beyond the estimate either.
        limit_bytes = sizing.ceiling_bytes or (sizing.memory_bytes if sizing.kept_tokens else None)
        after_leaving.enter_context(enforce_memory_limit(limit_bytes, partial(_warn_of_peak, config, logger)))
        make_generator = training_parts(config).generator
        if make_generator:
            state.metric_evaluator = MetricEvaluator(bootstrap.job, compute_device, make_generator, logger)
        state.on_recording = recorder.inherit
        state.on_drift = recorder.note_drift
        step_timer = StepTimer(state.learner)
        stack.callback(step_timer.close)
        telemetry = Telemetry(recorder, step_timer, HealthMonitor(state, fleet, recorder))
        checkpoints, make_agent = _checkpoints_and_agent(state, fleet, uploader)
        state_sender = StateSender(state, fleet.pulse)
        after_leaving.callback(_wait_for_save, checkpoints)

        checkpoints.resume()
        if not launcher.restarted:
            state.reopen()
        bootstrap.folder.write_config(bootstrap.job)
        bootstrap.on_loaded()
        if min_islands > config.islands and bootstrap.founder and not state.finished:
            logger.event("waiting", f"Waiting for {min_islands} islands.")

        fleet.on_follower = state_sender.serve_follower
        with launcher.stop.listening(fleet.abort_generation):
            try:
                agent = make_agent(state_sender, telemetry, launcher.stop, launcher.on_training)
                with task.running(state, fleet, telemetry, launcher.stop):
                    agent.run(launcher.must_stay)
            except Stopped as error:
                continues_elsewhere = fleet.has_remote_peers
                stack.close()  # The others do not wait for the save.
                checkpoints.save_now()
                raise Stopped(_stop_message(state.step, continues_elsewhere), error.exit_code - 128) from None
            except Float16Overflow:
                stack.close()
                checkpoints.save_now()  # So that the run resumes from here in another precision.
                raise
            finally:
                state_sender.end("it has left")
                fleet.on_follower = Fleet.refuse_follower


def _checkpoints_and_agent(
    state: TrainState, fleet: Fleet, uploader: Uploader | None
) -> tuple[CheckpointManager, Callable[..., ElasticAgent]]:
    """The agent still needs the arguments that follow the checkpoints."""
    if isinstance(state, PoolState):
        stage_checkpoints = PoolCheckpoints(state, fleet.pulse, uploader, fleet.member.name)
        return stage_checkpoints, partial(PoolAgent, state, fleet, stage_checkpoints)
    checkpoints = CheckpointManager(state, fleet.pulse, uploader)
    return checkpoints, partial(ElasticAgent, state, fleet, checkpoints)


def _make_fleet(
    bootstrap: Bootstrap, launcher: Launcher, logger: RunLogger, device: torch.device, min_islands: int
) -> Fleet:
    timeout_s = bootstrap.job.config.failure_timeout
    connections = bootstrap.connections
    member = Member(
        new_id(),
        bootstrap.name,
        launcher.machine,
        founder=bootstrap.founder,
        spare=launcher.index > 0,
        gpu=gpu_id(device),
    )
    files = bootstrap.files() if bootstrap.is_open else {}
    join_service = JoinService(msgspec.to_builtins(bootstrap.join_config), files, timeout_s, logger.event)
    fleet = Fleet(member, connections, join_service, min_islands, timeout_s, logger.event)
    if bootstrap.is_open:
        connections.on_addresses = partial(_try_to_write_record, bootstrap)
        bootstrap.write_record(bootstrap.known_addresses)
    connections.add_addresses(bootstrap.known_addresses)
    return fleet


def _try_to_write_record(bootstrap: Bootstrap, addresses: list[str]) -> None:
    with suppress(OSError):
        bootstrap.write_record(addresses)


def _warn_of_peak(config: TrainConfig, logger: RunLogger, resident_bytes: int) -> None:
    if resident_bytes > (config.memory_bytes or math.inf):
        message = f"This process holds {resident_bytes / 1e6:,.0f} MB, more than --memory {config.memory}."
        logger.event("warning", f"{message} The plan has missed something, and the peak may be higher.")


def _wait_for_save(checkpoints: CheckpointManager) -> None:
    with suppress(AtollError):  # If a save is still under way, another error is too.
        checkpoints.wait()


def _stop_message(step: int, continues_elsewhere: bool) -> str:
    if continues_elsewhere:
        advice = "The run goes on elsewhere; the same command rejoins it."
    else:
        advice = "Run the same command to resume."
    return f"Stopped, with step {step} saved. {advice}" if step else f"Stopped. {advice}"
