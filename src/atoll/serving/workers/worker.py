"""A worker process of a server or an RL trainer: one rank of the leader's replica, or a replica of its own."""

import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import torch

from atoll.config.serve import EngineConfig
from atoll.core.device import release_memory, side_thread
from atoll.core.errors import AtollError, PeerLost, UserError, describe
from atoll.net.collectives.nccl import gpu_id
from atoll.net.messages import FileOffer, JoinQuery
from atoll.net.rendezvous import dial_any
from atoll.net.transport.channel import Channel, WireProtocol, unexpected
from atoll.serving.engine import Engine
from atoll.serving.messages import Cancel, FollowTrainer, Request, SetAdapter, SetWeights, SwapWeights, WeightChange
from atoll.serving.model_info import ModelInfo
from atoll.serving.pool.joiner import PoolJoiner
from atoll.serving.pool.messages import DECODER as POOL_DECODER
from atoll.serving.replica import (
    ReplicaPosition,
    Say,
    ServingReplica,
    blocks_that_fit,
    load_expert_host,
    load_stage,
    set_up_backend,
    under_memory_limit,
)
from atoll.serving.runner.experts import ExpertHost
from atoll.serving.runner.parallel_plan import ServingPlan
from atoll.serving.runner.stage import Stage
from atoll.serving.weight_sync import apply_change
from atoll.serving.workers.all_reduce import StarSpoke
from atoll.serving.workers.channel import (
    AllocateKVCache,
    BroadcastStep,
    BroadcastWeight,
    ConnectGpus,
    Dismissed,
    ForwardStep,
    KVBlocks,
    PartialSum,
    Ping,
    Ready,
    RoutedTokens,
    StepDone,
    WeightChunk,
    WorkerChannel,
)
from atoll.serving.workers.context_parallel import run_follower_part
from atoll.serving.workers.gpu_group import GpuGroup
from atoll.serving.workers.join_config import SERVING, WorkerJoinConfig, describe_role, obtain_model, read_join_settings
from atoll.serving.workers.leader import ReplicaLeader

CONNECT_TIMEOUT_S = 60.0
"""For how long a worker keeps trying to connect."""
_HANDSHAKE_TIMEOUT_S = 3600.0
"""A server accepts connections only once it has loaded its own part."""


@dataclass(frozen=True)
class LeaderAddress:
    address: str
    """One, or several with commas, which are tried in order."""
    token: str | None
    protocol: WireProtocol = SERVING

    def connect(self) -> Channel:
        return dial_any(self.address.split(","), self.token, self.protocol, answer_s=_HANDSHAKE_TIMEOUT_S)


class ServingWorker:
    """It reconnects when it loses the server, and keeps what it has loaded if its role stays the same."""

    def __init__(
        self,
        config: EngineConfig,
        leader: LeaderAddress,
        position: ReplicaPosition,
        say: Say,
        folder: Path | None = None,
    ) -> None:
        self._config = config
        self._leader = leader
        self._position = position
        self._say = say
        self._folder = folder
        """The model's folder, for a worker that the leader has started on its own machine."""
        self.on_ready: Callable[[], None] = lambda: None
        self.name = ""
        self._part: Stage | ExpertHost | ReplicaLeader | PoolJoiner | None = None
        self._offer = FileOffer("none", {}, {}, [])
        self._resources = ExitStack()

    def work(self, preferred_rank: int = 0) -> None:
        """Runs until the server stops."""
        with under_memory_limit(self._config, self._say), self._resources:
            while True:
                connection, offer = self._connect(preferred_rank)
                join_config, config = read_join_settings(offer, self._config)
                if not self._folder:
                    preferred_rank = join_config.rank
                decoder = POOL_DECODER if join_config.pool else None
                channel = WorkerChannel(connection, "the server", config.failure_timeout, decoder=decoder)
                with closing(channel):
                    try:
                        self._serve(channel, offer, join_config, config)
                    except Dismissed:
                        return
                    except PeerLost as error:
                        self._say(f"{error} Calling again.")

    def _connect(self, preferred_rank: int) -> tuple[Channel, FileOffer]:
        deadline = time.monotonic() + CONNECT_TIMEOUT_S
        while True:
            try:
                connection = self._leader.connect()
                connection.send(JoinQuery(str(preferred_rank), True))
                offer = connection.receive(_HANDSHAKE_TIMEOUT_S)
                if not isinstance(offer, FileOffer):
                    raise unexpected(offer)
                return connection, offer
            except OSError as error:
                if time.monotonic() > deadline:
                    error_type = AtollError if self._part else UserError
                    raise error_type(f"No server answers at {self._leader.address}: {describe(error)}.") from None
                time.sleep(0.5)

    def _serve(
        self, channel: WorkerChannel, offer: FileOffer, join_config: WorkerJoinConfig, config: EngineConfig
    ) -> None:
        if offer != self._offer:
            self._load(offer, join_config, config)
            self._offer = offer
        role = "a machine of its pool" if join_config.pool else describe_role(join_config.rank)
        self._say(f"Working for {self._leader.address}, as {role}.")
        if isinstance(self._part, PoolJoiner):
            self._part.run(channel)
        elif isinstance(self._part, Stage) and join_config.plan:
            self.on_ready()
            _run_rank(channel, self._part, join_config.plan, join_config.rank, is_local=bool(self._folder))
        elif isinstance(self._part, ExpertHost):
            self.on_ready()
            _run_expert_host(channel, self._part)
        elif isinstance(self._part, ReplicaLeader) and (engine := self._part.next_engine()):
            self.on_ready()
            channel.send(Ready(engine.context, bool(config.prefill_workers), self.name, config.max_running))
            _run_replica(channel, engine, self._part.replica)

    def _load(self, offer: FileOffer, join_config: WorkerJoinConfig, config: EngineConfig) -> None:
        self._resources.close()
        if join_config.pool:
            self._part = None
            joiner = PoolJoiner(config, offer, join_config.pool, self._leader.connect, self._say)
            self._part = self._resources.enter_context(closing(joiner))
            return
        folder = self._folder or obtain_model(self._config, offer, self._leader.connect, self._say)
        self._part = None  # Frees the old weights before the new ones are loaded.
        release_memory()
        if join_config.plan:
            position = self._position if self._folder else ReplicaPosition()
            backend = set_up_backend(config, position, self._say)
            load = load_expert_host if join_config.plan.placement else load_stage
            self._part = load(config, folder, join_config.plan, join_config.rank, backend, position)
        else:
            own_leader = ReplicaLeader(config, ModelInfo(config, folder), self._position, self._say)
            self._part = self._resources.enter_context(closing(own_leader))
            own_leader.load()


@torch.no_grad()
def _run_rank(channel: WorkerChannel, stage: Stage, plan: ServingPlan, rank: int, is_local: bool) -> None:
    """Only a rank that the leader has started on its own machine uses NCCL, which has no encryption."""
    device = stage.cache.device
    star = StarSpoke(channel, plan, rank)
    group = None
    channel.send(Ready(blocks_that_fit(stage), gpu=gpu_id(device) if is_local else None))
    with ExitStack() as stack:
        while True:
            match channel.receive():
                case ForwardStep() as step, torch.Tensor() as hidden if plan.cp > 1:
                    run_follower_part(channel, stage, step.spans, hidden.to(device), rank, plan.cp)
                case KVBlocks() as blocks, _:
                    stage.cache.write(blocks.block_ids, blocks.content)
                case ForwardStep() as step, torch.Tensor() as hidden:
                    hidden = stage.run(step.spans, hidden.to(device), group or star)
                    if rank % plan.tp == 0:
                        channel.send(StepDone(list(hidden.shape)), hidden)
                case ConnectGpus() as command, _ if is_local:
                    group = stack.enter_context(closing(GpuGroup([channel])))
                    group.connect(command.store_path, rank % plan.tp, plan.tp, device)
                case BroadcastStep() as step, _ if group:
                    stage.run(step.spans, group.broadcast(torch.empty(step.size, device=device)), group)
                case BroadcastWeight() as weight, _ if group:
                    stage.loaded.update_weight(weight.name, group.broadcast(torch.empty(weight.size, device=device)))
                case AllocateKVCache() as command, _:
                    stage.open(command.num_blocks)
                case SetAdapter() as command, _:
                    stage.loaded.adapters.set(command.id, command.lora)
                case WeightChunk() as weight, torch.Tensor() as whole:
                    stage.loaded.update_weight(weight.name, whole)
                case Ping() as ping, _:
                    if group:
                        group.check()
                    channel.send(ping)
                case other, _:
                    raise channel.out_of_turn(other)


@torch.no_grad()
def _run_expert_host(channel: WorkerChannel, host: ExpertHost) -> None:
    channel.send(Ready(sys.maxsize))  # It keeps no KV cache.
    while True:
        match channel.receive():
            case RoutedTokens() as routed, torch.Tensor() as tokens:
                output = host.answer(routed.block, tokens)
                channel.send(PartialSum(list(output.shape)), output)
            case Ping() as ping, _:
                channel.send(ping)
            case AllocateKVCache() | SetAdapter(), _:
                pass
            case other, _:
                raise channel.out_of_turn(other)


def _run_replica(channel: WorkerChannel, engine: Engine, replica: ServingReplica) -> None:
    forwarding = side_thread("atoll-commands", torch.device("cpu")).submit(_forward_commands, channel, engine, replica)
    forwarding.add_done_callback(lambda _: engine.stop())
    engine.run(channel.send)
    if forwarding.done():
        forwarding.result()


def _forward_commands(channel: WorkerChannel, engine: Engine, replica: ServingReplica) -> None:
    """Passes the leader's commands to the engine. A trainer's weight updates add up here, and go on all at once."""
    trained = None
    flat = torch.empty(0)
    while True:
        command, _ = channel.receive()
        match command:
            case Request() | Cancel() | SetAdapter():
                engine.send(command)
            case FollowTrainer():
                trained = replica.trained(command)
                replica.merge_here(trained, {})
                flat = trained.initial_flat()
            case WeightChange() if trained:
                try:
                    apply_change(command, flat)
                except ValueError as error:
                    raise PeerLost(f"Lost {channel.name}: {error}.") from None
            case SwapWeights() if trained:
                channel.send(Ping())
                engine.send(SetWeights(command.version, trained.engine_weights(flat)))
            case _:
                raise channel.out_of_turn(command)
