"""An island that joins a run. It needs only to reach the host's one port."""

import math
import socket
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Self, TypeVar

import torch

from atoll.core.errors import PeerLost, ProtocolError, UserError
from atoll.net import messages as m
from atoll.net.epoch import POLL_S, Check, Epoch, Mailbox, gpu_id, make_link
from atoll.net.fetch import Fetched, Fetcher
from atoll.net.gate import OnEvent
from atoll.net.group import GroupLink
from atoll.net.routes import Routes
from atoll.net.wire import describe, hang_up, unexpected

T = TypeVar("T")


class _Replaced(Exception):
    """The host has sent a newer plan than the one that we are connecting for."""


class Guest:
    """Connects and proves the token at once. `local` is for islands that the host itself started on its machine."""

    def __init__(
        self,
        address: str,
        name: str | None,
        token: str | None,
        device: torch.device,
        advertise: str | None,
        on_event: OnEvent,
        local: bool = False,
    ) -> None:
        wanted = m.check_island_name(socket.gethostname().split(".")[0][:48] or "island" if name is None else name)
        self._device, self._report, self._local = device, on_event, local
        self._mailbox = Mailbox()
        self._routes = Routes(address, token, self._mailbox, on_event)
        # The latest of what the host has said.
        self._changed = threading.Condition()
        self._offer: m.Offer | None = None
        self._invitation: m.Invitation | None = None
        self._plan: m.Connect | None = None
        self._committed = 0
        self._finished = False
        self._failure: str | None = None
        self._link: GroupLink | None = None
        self._link_epoch = 0
        with ExitStack() as on_failure:
            self._control = self._routes.call_host()
            on_failure.callback(self._control.close)
            on_failure.callback(self._routes.close)
            advertised = self._routes.listen(self._control.socket.getsockname()[0], advertise)
            self.name = self._introduce(m.Join(m.Member(wanted, local, gpu_id(device), advertised), name is None))
            on_failure.pop_all()
        self._listener = threading.Thread(target=self._listen, name="atoll-control", daemon=True)
        self._listener.start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if error is None:
            self.close()
        else:
            self.refuse(str(error) or type(error).__name__)

    @property
    def offer(self) -> m.Offer:
        """The run's settings and files. Waits until the host has them ready."""
        return self._wait(lambda: self._offer)

    def fetch(
        self,
        files: Mapping[str, m.FileInfo],
        into: Path,
        have: Iterable[Path] = (),
        keep: bool = True,
        check: Check = lambda: None,
    ) -> Fetched:
        """Make `into/<name>` hold each file. What is there already, in `have` or in the cache is not sent.

        With `keep`, what is sent stays in the cache, and a transfer that breaks off goes on from there next time.
        """
        fetcher = Fetcher(self._routes.dial_host, not self._local, self._report, check)
        return fetcher.fetch(files, into, have, keep)

    def ready(self) -> None:
        """Ask to be in the next epoch, and in every one after it."""
        self._control.tell(m.Ready())

    def refuse(self, reason: str) -> None:
        """Tell the host why this island cannot take part, and close."""
        self._leave(m.Refusal(reason))

    def next_invitation(self, check: Check) -> m.Invitation | None:
        """Wait for the next epoch, which ends the current one. None means that the run finished well."""
        self._wait(lambda: self._finished or self._invitation, check)
        if self._link:
            self._link.wait_closed(check)
        with self._changed:
            invitation, self._invitation, self._plan = self._invitation, None, None
            return None if self._finished else invitation

    def accept(self, invitation: m.Invitation, check: Check = lambda: None) -> Epoch:
        """Say that we have loaded what the epoch starts from, then wait for the others and connect to them."""

        def still_invited() -> None:
            check()
            if self._invitation:
                raise PeerLost("The first island has replaced its invitation.")

        self._control.tell(m.Accept(invitation.serial))
        while True:
            plan = self._wait(lambda: self._plan, still_invited)
            with suppress(_Replaced):
                return self._connect(plan, still_invited)

    def close(self) -> None:
        """Wait for the others to receive the last collective, and leave."""
        self._leave(m.Goodbye())

    def _leave(self, last_words: m.Message) -> None:
        if self._link:
            self._link.wait_closed(lambda: None)
        with self._changed:
            self._failure = self._failure or "This island has left the run."
        self._control.tell(last_words)
        self._listener.join(3.0)  # The host hangs up once it has read them.
        hang_up(self._control.socket)
        self._routes.close()
        self._mailbox.discard(math.inf)

    def _introduce(self, join: m.Join) -> str:
        try:
            self._control.watch()
            self._control.send(join)
            answer = self._control.receive()
        except OSError as error:
            raise PeerLost(f"Lost the first island at {self._routes.host}: {describe(error)}.") from None
        if isinstance(answer, m.Refusal):
            raise UserError(answer.reason)
        if not isinstance(answer, m.Welcome):
            raise unexpected(answer)
        return answer.name

    def _wait(self, get: Callable[[], T | None], check: Check = lambda: None) -> T:
        while True:
            with self._changed:
                self._changed.wait_for(lambda: get() or self._failure or self._finished, POLL_S)
                if not self._failure and (found := get()):
                    return found
            self._raise_if_over()
            check()

    def _raise_if_over(self) -> None:
        if self._failure or self._finished:
            raise PeerLost(self._failure or "The run finished before this island could take part.")

    def _connect(self, plan: m.Connect, check: Check) -> Epoch:
        def current() -> None:
            check()
            if self._plan is not plan:
                raise _Replaced
            self._raise_if_over()

        self._mailbox.discard(plan.epoch)
        with ExitStack() as on_failure:
            try:
                pipes = self._routes.open_pipes(plan, current, on_failure)
                link = make_link(plan, self._device, pipes, self._mailbox, self._control.tell, current)
            except (OSError, RuntimeError) as error:
                # If another member has died, the host is about to send a new plan. If not, the fault is here.
                for _ in range(round(5 / POLL_S)):
                    current()
                    time.sleep(POLL_S)
                reason = f"Could not connect to the other islands through {self._routes.host}: {describe(error)}."
                self.refuse(reason)
                raise PeerLost(reason) from error
            on_failure.pop_all()
            on_failure.callback(link.member_left, None, 0, "The group could not be formed.")
            with self._changed:
                self._link, self._link_epoch = link, plan.epoch
            self._control.tell(m.Connected(plan.epoch))
            self._wait(lambda: self._committed == plan.epoch, current)
            on_failure.pop_all()
        return Epoch(plan.epoch, [member.name for member in plan.members], link)

    def _listen(self) -> None:
        try:
            while True:
                self._hear(self._control.receive(None))
        except (OSError, ProtocolError) as error:
            reason = f"Lost the first island at {self._routes.host}: {describe(error)}."
            if self._plan:
                reason = f"Lost island {self._plan.members[0].name} at {self._routes.host}: {describe(error)}."
            news = not (self._finished or self._failure)
            self._fail(reason)
            if news:
                self._report("lost", reason, address=self._routes.host)
        finally:
            self._control.close()

    def _fail(self, reason: str) -> None:
        with self._changed:
            if not self._finished:
                self._failure = self._failure or reason
            if self._link:
                self._link.member_left(None, 0, self._failure or reason)
            self._changed.notify_all()

    def _hear(self, message: m.Message) -> None:
        with self._changed:
            match message:
                case m.Offer():
                    self._offer = message
                case m.Invitation():
                    self._invitation = message
                case m.Connect() if 0 < message.rank < len(message.members):
                    self._plan = message
                case m.CallBack(epoch, peer):
                    self._mailbox.put(epoch, peer, b"")
                case m.Publish(epoch, key, value):
                    self._mailbox.put(epoch, key, value)
                case m.Commit(epoch):
                    self._committed = epoch
                case m.Left(epoch, rank, num_collectives, reason):
                    if self._link and epoch == self._link_epoch:
                        self._link.member_left(rank, num_collectives, reason)
                case m.Finish(None):
                    self._finished = True
                case m.Finish(error):
                    self._fail(f"The first island stopped the run: {error}")
                case m.Refusal(reason):
                    self._fail(reason)
                case _:
                    raise unexpected(message)
            self._changed.notify_all()
