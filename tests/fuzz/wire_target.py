"""Bytes from a peer, for every parser on the wire. The first byte of an input picks the parser.

All but the last get their bytes as if TLS had decrypted them, since a peer with the token may send anything.
"""

import socket
import ssl
import struct
from contextlib import suppress

import msgspec
from channels import identity

from atoll.core.errors import PeerLost, ProtocolError
from atoll.net import messages as m
from atoll.net.collectives.multipath.reassembly import Reassembler, Segment
from atoll.net.collectives.multipath.scheduler import PathScheduler
from atoll.net.collectives.multipath.subflow import Subflow
from atoll.net.collectives.traffic_meter import TrafficMeter
from atoll.net.transport import handshake
from atoll.net.transport.channel import Channel
from atoll.probe import protocol as probe
from atoll.serving import messages as engine
from atoll.serving.workers import channel as cluster

TOKEN = "a secret for tests"


class Replay:
    """Stands in for a `TlsStream` whose peer has sent `data` and hung up."""

    socket = None
    unsent_bytes = 0

    def __init__(self, data):
        self._unfilled = memoryview(data)

    def read_nowait(self, into):
        if len(into) and not self._unfilled:
            raise ConnectionError("the connection was closed")
        size = min(len(into), len(self._unfilled))
        into[:size] = self._unfilled[:size]
        self._unfilled = self._unfilled[size:]
        return size

    def read_into(self, into, timeout_s=None):
        while len(into):
            into = into[self.read_nowait(into) :]

    def wake_for(self, num_bytes):
        pass

    def close(self):
        pass


class QuietChannel(Channel):
    def start_heartbeats(self, interval_s, timeout_s):
        pass


def read_messages(protocol, data):
    channel = Channel(Replay(data), protocol, TOKEN)
    with suppress(ConnectionError, ProtocolError):
        while True:
            channel.receive()


def read_worker_messages(data):
    channel = cluster.WorkerChannel(QuietChannel(Replay(data), m.TRAINING, TOKEN), "the peer", 1.0)
    with suppress(PeerLost):
        while True:
            channel.receive()


def read_pieces(data):
    strand = Subflow(Replay(data), 2, TrafficMeter())
    merger = Reassembler(2)
    splitter = PathScheduler(2)
    splitter.open(0)
    splitter.write(bytes(1000))
    splitter.take(1.0)
    with suppress(ConnectionError):
        while True:
            for frame in strand.read():
                if isinstance(frame, Segment):
                    merger.add(0, frame, 2.0)
                else:
                    splitter.on_ack(frame, 2.0)
                    splitter.take(3.0)


def answer_a_stranger(data):
    handshake.opens_a_channel(data)
    with socket.create_server(("127.0.0.1", 0)) as port, socket.create_connection(port.getsockname()) as stranger:
        # Closing then resets the connection, so that thousands of runs leave no ports waiting.
        stranger.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
        stranger.sendall(data)
        stranger.shutdown(socket.SHUT_WR)
        with port.accept()[0] as sock:
            try:
                handshake.answer(sock, identity(), TOKEN, m.TRAINING)
            except (OSError, ProtocolError):
                return
    raise AssertionError("A caller without the token was admitted.")


PARSERS = [
    lambda data: read_messages(m.TRAINING, data),
    lambda data: read_messages(probe.PROBING, data),
    read_worker_messages,
    read_pieces,
    answer_a_stranger,
]


def run(data):
    if data:
        PARSERS[data[0] % len(PARSERS)](data[1:])


def frame(message, raw=b""):
    body = msgspec.msgpack.encode(message)
    return b"\0" + len(body).to_bytes(4) + body + raw


def client_hello():

    outgoing = ssl.MemoryBIO()
    with suppress(ssl.SSLWantReadError):
        handshake.caller_context().wrap_bio(ssl.MemoryBIO(), outgoing).do_handshake()
    return outgoing.read()


def seeds():
    member = m.Member("0a", "désk", "1b")
    training = [
        m.Hello(member, "run", "127.0.0.1:7600", ["10.0.0.1:7600"], "127.0.0.1:7600"),
        m.JoinQuery("desk", True),
        m.FileOffer("desk", {"lr": 0.1, "nested": [{"a": None}]}, {"base/weights": m.FileInfo("0" * 64, 5)}, ["a:1"]),
        m.FileRequest("0" * 64, 3),
        m.RangesRequest("0" * 64, [(0, 8), (8, 20)]),
        m.PieceList([m.FilePiece(0, 8, "0" * 64)]),
        m.FileData(b"\0\xff" * 20, True),
        m.PipeRequest("0a", "1-e", "0a", "1b", ["a:1", "b:1"], 1),
        m.Status(3, m.Phase.TRAINING, proposal=m.Proposal("00000001-ab", 7, "0a", [member], [1], [("0a", "0a", "0a")])),
        m.TelemetryMessage([b"{}"], 1.5, 2.5),
        m.StreamItem(b"header", 0),
    ]
    probing = [
        probe.Join("0a", "desk", True, "1b", 2, "a:1"),
        probe.Welcome("desk", 5.0),
        probe.Dial([probe.Target("0a", "a:1")]),
        probe.RunPairTest("0a", probe.Target("1b", None)),
        probe.PairTestDone(probe.Inflow(1e6, 0.01)),
    ]
    serving = [
        frame(cluster.Ready(7, True, "desk", 4)),
        frame(cluster.PartialSum([2, 3]), bytes(24)),
        frame(cluster.WeightChunk("lm_head.weight", [4]), bytes(16)),
        frame(cluster.KVBlocks([1, 2], b"pages")),
        frame(engine.Request(1, [1, 2, 3], engine.SamplingParams(8, 0.5, logit_bias={3: 1.0}), cache=b"pages")),
        frame(
            engine.EngineReport(
                [engine.RequestUpdate(1, [5], [engine.TokenLogprobs(-1.0, [(5, -1.0)])])], {"running": 1}, {"a": 2.0}
            )
        ),
        frame(engine.FollowTrainer({"weight": (2, 3)})),
        frame(engine.WeightChange(0, "int8", b"payload")),
    ]
    piece = struct.pack("!QqI", 1, 0, 4) + b"data"
    receipt = struct.pack("!QqI5Q", 0, 500, 40, 2_000_000, 1, 1_500_000, 0, 0)
    heartbeat_and_goodbye = b"\1\0\0\0\0" + b"\2\0\0\0\3bye"
    return [
        *(b"\0" + frame(message) + heartbeat_and_goodbye for message in training),
        *(b"\1" + frame(note) for note in probing),
        *(b"\2" + each for each in serving),
        b"\3" + piece + receipt,
        b"\3" + struct.pack("!QqI", 2, 4, 2) + b"ab" + piece,
        b"\4" + client_hello(),
    ]
