"""`train` on one island, from start to finish: take up a post, train, export, and sum up."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext, suppress
from dataclasses import asdict
from functools import partial
from typing import Any

import msgspec
import torch

from atoll.chat.tokenizer import prompt_ids
from atoll.checkpoint.best import best_of, read_scores
from atoll.checkpoint.folder import FolderStore
from atoll.checkpoint.uploader import Uploader
from atoll.config.options import make
from atoll.config.train import TrainConfig
from atoll.core import mapped
from atoll.core.device import pick_device, pick_dtype, release_memory
from atoll.core.errors import AtollError, Stopped, describe_failure
from atoll.core.memory_limit import keeping_under
from atoll.core.progress import ProgressDisplay
from atoll.diagnose.failure_classes import classify
from atoll.diagnose.report.write import leave_page
from atoll.models import source
from atoll.models.spill import Releasing
from atoll.models.weights import mapped_model
from atoll.net.collectives.connect import gpu_id
from atoll.net.membership.fleet import Fleet
from atoll.net.membership.join_service import JoinService
from atoll.net.membership.state_machine import new_id
from atoll.net.messages import Member
from atoll.training.artifacts.base_weights import OpenWeights
from atoll.training.artifacts.checkpoint_manager import CheckpointManager
from atoll.training.artifacts.export import export_final
from atoll.training.artifacts.run_directory import RunDirectory
from atoll.training.artifacts.sweep_results import final_loss
from atoll.training.artifacts.uploads import uploading
from atoll.training.elastic.agent import ElasticAgent
from atoll.training.elastic.bootstrap import Bootstrap
from atoll.training.elastic.create_run import create_run
from atoll.training.elastic.join import join, join_beside
from atoll.training.elastic.state_sender import StateSender
from atoll.training.executors.sharded.launched_ranks import assist
from atoll.training.executors.sharded.options import check_shapes
from atoll.training.executors.sharded.rank_info import launched_rank
from atoll.training.executors.sharded.rank_zero import lead
from atoll.training.executors.sharded.world import World
from atoll.training.held_out import has_baseline
from atoll.training.job import Job
from atoll.training.launch.launcher import Launcher
from atoll.training.memory.planner import room_for
from atoll.training.result import TrainResult
from atoll.training.state import TrainState
from atoll.training.task import TrainingTask
from atoll.training.telemetry.logger import RunLogger, read_lines
from atoll.training.telemetry.monitor import HealthMonitor
from atoll.training.telemetry.recorder import TimingRecorder
from atoll.training.telemetry.step_timer import StepTimer
from atoll.training.telemetry.telemetry import Telemetry
from atoll.training.telemetry.throughput import Totals
from atoll.training.telemetry.trackers import require_trackers

_SAMPLE_TOKENS = 200


def run(config: TrainConfig, launcher: Launcher | None = None, task: TrainingTask | None = None) -> TrainResult:
    """As this machine's only island, or as the first that a `launcher` has started."""
    if (seat := launched_rank(config)) and seat.rank:
        return assist(config, seat)
    launcher = launcher or Launcher()
    return lead(config, launcher, partial(_run, config, launcher, task or TrainingTask()))


def run_beside(config: TrainConfig, launcher: Launcher, task: TrainingTask) -> None:
    """As one of the other islands that a launcher has started."""
    lead(config, launcher, partial(_run_beside, config, launcher, task))


def run_island(options: dict[str, Any], launcher: Launcher) -> dict[str, Any] | None:
    """The `IslandProgram` of `train --islands`."""
    config = make(TrainConfig, options)
    if launcher.index:
        run_beside(config, launcher, TrainingTask())
        return None
    return asdict(run(config, launcher))


def _run(config: TrainConfig, launcher: Launcher, task: TrainingTask, world: World | None) -> TrainResult:
    require_trackers(config)
    if not config.join:
        check_shapes(config)
    device = world.device if world else pick_device()
    logger = RunLogger(ProgressDisplay())
    with _explaining(device, task.memory_advice), ExitStack() as stack:
        stack.callback(logger.close)
        task.open(stack)
        post = join(config, logger, stack) if config.join else create_run(config, launcher.secret, logger, stack, task)
        # However the run ends: after the recorder has closed, and while the folder is still held.
        stack.callback(leave_page, post.folder.path, logger.event)
        base_weights = OpenWeights(post.job, stack)
        # The last upload goes on during the export, and its failure is reported after it.
        uploader = stack.enter_context(uploading(post.job, post.folder, logger, launcher.stop))
        _take_part(post, launcher, logger, device, world, task, uploader)
        # The export's model takes the place of the training state.
        release_memory()
        job = post.job
        folder = post.folder
        exported = export_final(folder, job.config, base_weights, partial(logger.event, "warning"))
        totals = Totals(**exported.facts["totals"])
        logger.event("exported", f"Wrote {folder.path / 'model'}.")
    logs = {name: folder.path / "sweep" / name / "metrics.jsonl" for name in job.variants if name}
    runs = {name: final_loss(list(read_lines(log))) for name, log in logs.items()}
    log = logs[min(runs, key=runs.__getitem__)] if runs else folder.metrics
    last = job.runs[0].steps
    ends = (line for line in read_lines(log) if line["step"] in (0, 1, last))
    losses = {(key, line["step"]): line[key] for line in ends for key in ("loss", "eval_loss") if key in line}
    checkpoints = FolderStore(folder.checkpoints, 1, logger.display.say)
    scores = read_scores(folder.metrics)
    best_step = best_of(checkpoints.steps(), scores)
    return TrainResult(
        out=str(folder.path),
        steps=job.steps,
        tokens=totals.tokens,
        seconds=totals.seconds,
        goodput=totals.goodput,
        first_loss=losses.get(("loss", 1)),
        loss=losses.get(("loss", last)),
        first_eval_loss=losses.get(("eval_loss", 0)) if has_baseline(folder.metrics) else None,
        eval_loss=losses.get(("eval_loss", last)),
        best_step=best_step,
        best_eval_loss=scores[best_step] if best_step and job.measure == "loss" else None,
        best_checkpoint=str(checkpoints.path(best_step)) if best_step else None,
        sample=_sample(job, folder, device) if config.sample else None,
        runs={name: loss if math.isfinite(loss) else None for name, loss in runs.items()},
    )


def _run_beside(config: TrainConfig, launcher: Launcher, task: TrainingTask, world: World | None) -> None:
    device = world.device if world else pick_device(launcher.index)
    logger = RunLogger(ProgressDisplay(quiet=True))
    with _explaining(device, task.memory_advice), ExitStack() as stack:
        stack.callback(logger.close)
        task.open(stack)
        post = join_beside(launcher.wait_for_run_description(), launcher.index, logger, stack, task)
        uploader = stack.enter_context(uploading(post.job, post.folder, logger, launcher.stop))
        _take_part(post, launcher, logger, device, world, task, uploader)


@contextmanager
def _explaining(device: torch.device, advice: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise AtollError(f"The run cannot go on: {error}. Once that is mended, the same command resumes.") from error
    except (RuntimeError, MemoryError) as error:
        # On a CPU, torch raises a plain RuntimeError.
        if classify(describe_failure(error)).kind != "out_of_memory":
            raise
        raise AtollError(f"{device} ran out of memory. {advice}") from error


def _take_part(
    post: Bootstrap,
    launcher: Launcher,
    logger: RunLogger,
    device: torch.device,
    world: World | None,
    task: TrainingTask,
    uploader: Uploader | None,
) -> None:
    device = torch.device("cpu") if world else device  # A sharded island exchanges from files.
    config = post.job.config
    mesh = post.mesh
    spare = launcher.index > 0
    member = Member(new_id(), post.name, launcher.machine, post.founder, spare, gpu_id(device))
    files = post.files() if post.is_open else {}
    desk = JoinService(msgspec.to_builtins(post.terms), files, config.failure_timeout, logger.event)
    needs = 1 if launcher.restarted else post.needs
    fleet = Fleet(member, mesh, desk, needs, config.failure_timeout, logger.event)
    if post.is_open:
        mesh.on_addresses = lambda addresses: _remember(post, addresses)
        post.remember(post.known)
    mesh.look_at(post.known)
    launcher.attach(post, fleet, logger)
    with ExitStack() as after_leaving, ExitStack() as stack:
        # In touch before the model is loaded, so that the others know that this island is coming.
        stack.enter_context(fleet.open(post.job.key, gather=needs == 1 and mesh.address is not None))
        recorder = stack.enter_context(TimingRecorder(post.folder, fleet, logger))
        learner, sizing, summary = task.build(post.job, device, post.folder.path, world)
        logger.event("loaded", summary, **asdict(sizing))
        island = TrainState(post.job, post.folder, logger, device, learner, sizing)
        after_leaving.enter_context(keeping_under(island.sizing.ceiling_bytes, partial(_warn_of_peak, config, logger)))
        island.on_recording = recorder.inherit
        island.on_drift = recorder.note_drift
        stack.callback((step_timer := StepTimer(island.learner)).close)
        telemetry = Telemetry(recorder, step_timer, HealthMonitor(island, fleet, recorder))
        keeper = CheckpointManager(island, fleet.pulse, uploader)
        feeds = StateSender(island, fleet.pulse)
        after_leaving.callback(_let_finish, keeper)
        keeper.resume()
        post.folder.write_config(post.job)
        post.on_seated()
        if needs > config.islands and post.founder and not island.finished:
            logger.event("waiting", f"Waiting for {needs} islands.")
        fleet.on_follower = feeds.attend
        with launcher.stop.listening(fleet.break_epoch):
            try:
                agent = ElasticAgent(island, fleet, keeper, feeds, telemetry, launcher.stop, launcher.on_training)
                with task.running(island, fleet, telemetry, launcher.stop):
                    agent.run(launcher.must_stay)
            except Stopped as error:
                goes_on = fleet.has_company_elsewhere
                stack.close()  # The others do not wait for the save.
                keeper.save_now()
                raise Stopped(_farewell(island.step, goes_on), error.exit_code - 128) from None
            finally:
                feeds.end("it has left")
                fleet.on_follower = Fleet.turn_away


def _warn_of_peak(config: TrainConfig, logger: RunLogger, resident_bytes: int) -> None:
    if resident_bytes > (config.memory_bytes or math.inf):
        message = f"This process holds {resident_bytes / 1e6:,.0f} MB, more than --memory {config.memory}."
        logger.event("warning", f"{message} The plan has missed something, and the peak may be higher.")


def _let_finish(keeper: CheckpointManager) -> None:
    with suppress(AtollError):  # If a save is still under way, another error is too.
        keeper.wait()


def _farewell(step: int, goes_on: bool) -> str:
    again = "The run goes on elsewhere; the same command rejoins it." if goes_on else "Run the same command to resume."
    return f"Stopped, with step {step} saved. {again}" if step else f"Stopped. {again}"


def _remember(post: Bootstrap, addresses: list[str]) -> None:
    with suppress(OSError):
        post.remember(addresses)


def _sample(job: Job, folder: RunDirectory, device: torch.device) -> str:
    """From the exported model, through stock transformers. Answers are greedy; plain text would only repeat itself."""
    config = job.config
    is_chat = job.corpus.stats.format != "text"
    limit = job.inputs.num_positions
    path = folder.path / "model"
    trusted = config.trust_remote_code
    tokenizer = source.load_tokenizer(path, trusted)
    room = room_for(config, device)
    if in_files := 2 * sum(file.stat().st_size for file in source.weight_files(path)) > min(room.host, room.device):
        model = mapped_model(path, mapped.MmapAllocator(folder.path), trust_remote_code=trusted)
        device = torch.device("cpu")
    else:
        model = source.load_model(path, pick_dtype(config.dtype, device), trust_remote_code=trusted).to(device)
    options: dict[str, Any]
    if is_chat:
        ids = prompt_ids(tokenizer, [{"role": "user", "content": config.sample}])
        options = {"do_sample": False}
    else:
        ids = tokenizer.encode(config.sample)
        options = {"do_sample": True, "temperature": 0.6}
    prompt = torch.tensor([ids[-limit // 2 :]], device=device)
    torch.manual_seed(config.seed % 2**63)
    options |= {"attention_mask": torch.ones_like(prompt), "max_new_tokens": min(_SAMPLE_TOKENS, limit // 2)}
    with Releasing() if in_files else nullcontext():
        output = model.generate(prompt, **options)
    return tokenizer.decode(output[0, prompt.shape[1] * is_chat :], skip_special_tokens=True)
