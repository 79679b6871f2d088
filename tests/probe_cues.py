"""Faults for an island of a probe. Each is a function that its process calls first."""

import errno
import os
import threading
import time
from functools import partial

import torch

from atoll.net.files.stream import StreamSender
from atoll.probe import agent, compute, disk, kernel_rates, pair_test
from atoll.probe.allocation import DeviceAllocation


def be_brief():
    compute._WINDOW_S, disk._MAX_BYTES = 0.01, 0
    compute._MAX_SIDE, pair_test._MAX_BYTES = compute._FIRST_SIDE, 2**20


def small_probes():
    """A GPU's sizes would take the strict device minutes."""
    be_brief()
    kernel_rates._ACCELERATOR_SCALE = 1
    kernel_rates._ROUNDS = 1


def _signal_while_sending(number):
    send = StreamSender.send

    def sending(*arguments):
        StreamSender.send = send
        os.kill(os.getpid(), number)
        send(*arguments)

    StreamSender.send = sending


def signal_while_sending(number):
    return partial(_signal_while_sending, number)


def flip_a_bit():
    send = StreamSender.send

    def sending(self, header, data):
        changed = bytearray(data)
        if changed:
            changed[-1] ^= 1
        send(self, header, memoryview(changed))

    StreamSender.send = sending


def multiply_wrongly():
    matmul = torch.matmul

    def wrong(*factors, **options):
        product = matmul(*factors, **options)
        product[3, 5] += 1
        return product

    torch.matmul = wrong


def multiply_wrongly_later():
    check = DeviceAllocation.check
    DeviceAllocation.check = lambda self: multiply_wrongly() or check(self)


def multiply_slowly():
    matmul = torch.matmul
    torch.matmul = lambda *factors, **options: time.sleep(0.1) or matmul(*factors, **options)


def hang_with_a_heartbeat():
    agent._LAST_TEST_S = 0
    DeviceAllocation.check = lambda _: threading.Event().wait()


def answer_no_calls():
    agent.ProbeAgent.serve = lambda _self, channel, _note: channel.close()


def fill_the_disk():
    def fsync(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    os.fsync = fsync
