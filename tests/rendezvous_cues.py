"""For a process that looks for a run on the local network. Each is a function that it calls first."""

import os

from atoll.net import rendezvous


def search_briefly():
    rendezvous.SEARCH_S = 2.0


def stay_unannounced():
    os.environ["ATOLL_ANNOUNCE"] = "0"
