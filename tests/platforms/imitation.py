"""Makes a Linux process look like macOS or Windows to atoll. It is an imitation, from those systems' documentation.

atoll's modules get a standard library without what the system lacks, and no /proc. Other packages keep the real one,
since they have their own support for those systems. Windows' rules for files hold for all code, below one folder.
"""

import asyncio
import builtins
import ctypes
import errno
import fcntl
import io
import mmap
import os
import re
import select
import signal
import stat
import subprocess
import sys
import threading
import time
from contextlib import suppress
from functools import partial
from pathlib import Path
from types import ModuleType, SimpleNamespace

SETTINGS = "IMITATED_SYSTEM"
"""The variable through which `site/sitecustomize.py` does the same in child processes."""

_ONLY_ON_LINUX = {
    "os": r"sched_(?!yield).*|posix_fa.*|O_(DIRECT|TMPFILE|PATH|NOATIME)|fdatasync|pipe2|eventfd|memfd_create|pidfd.*",
    "mmap": r"MADV_(NO)?HUGEPAGE|MAP_POPULATE",
    "select": r"epoll|EPOLL.*",
    "signal": r"SIGRT.*|SIGPWR|pidfd.*|sigtimedwait|sigwaitinfo",
    "socket": r"TCP_(INFO|KEEPIDLE|CORK|QUICKACK|USER_TIMEOUT)|SO_PEERCRED|MSG_MORE",
    "resource": r"prlimit",
    "fcntl": r"F_[GS]ETPIPE_SZ",
}
_NOT_ON_WINDOWS = {
    "os": r"fork|register_at_fork|killpg|nice|[gs]et(e?[ug]id|priority|sid|pgid|_blocking)|getloadavg|sysconf|statvfs|"
    r"p(read|write)v?|(read|write)v|f?chown|fchmod|uname|mkfifo|sendfile|sched_yield|WNOHANG|PRIO_.*|"
    r"O_(NOFOLLOW|DIRECTORY|NONBLOCK|CLOEXEC|SYNC)",
    "mmap": r"(MADV|MAP|PROT)_.*",
    "select": r"poll|POLL.*|PIPE_BUF",
    "signal": r"SIG(HUP|KILL|STOP|CONT|URG|CHLD|ALRM|PIPE|PROF|QUIT|BUS|USR.|WINCH)|ITIMER_.*|setitimer|alarm|"
    r"pthread_.*|pause|sigwait",
    "socket": r"AF_UNIX|send_fds|recv_fds|SO_REUSEPORT|MSG_DONTWAIT",
    "time": r"clock_.*|CLOCK_.*|tzset",
}
_MODULES_NOT_ON_WINDOWS = {"fcntl", "resource", "pwd", "grp", "termios", "tty", "pty", "syslog"}
_LINUX_FOLDERS = ("/proc/", "/sys/", "/dev/fd/", "/dev/shm/")
_NEW_PROCESS_GROUP = 0x200
_TICKS_PER_S = 64


def imitate(system, root):
    """`system` is as in `sys.platform`. Call it before atoll is imported."""
    missing = dict(_ONLY_ON_LINUX)
    replaced = {"sys": {"platform": system}, "platform": {"libc_ver": lambda: ("", "")}}
    if system == "win32":
        missing |= {name: f"{names}|{missing.get(name, '')}" for name, names in _NOT_ON_WINDOWS.items()}
        rules = _WindowsFileRules(root)
        replaced |= _windows_replacements(rules)
        _restrict_the_whole_process(rules)
    _replace_imports(missing, replaced, _MODULES_NOT_ON_WINDOWS if system == "win32" else set())
    for module, name in ((os, "stat"), (os, "open"), (io, "open"), (builtins, "open")):
        setattr(module, name, partial(_without_linux_folders, getattr(module, name)))
    access = os.access
    os.access = lambda path, *more, **options: not _is_hidden(path) and access(path, *more, **options)


class _RestrictedModule(ModuleType):
    def __init__(self, real, missing, replaced):
        vars(self).update(replaced, _real=real, _missing=missing)

    def __getattr__(self, name):
        if re.fullmatch(self._missing, name):
            raise AttributeError(f"module {self._real.__name__!r} has no attribute {name!r} on this system")
        return getattr(self._real, name)

    def __setattr__(self, name, value):
        setattr(self._real, name, value)


def _is_atolls(namespace):
    return (namespace.get("__package__") or "").partition(".")[0] == "atoll"


def _replace_imports(missing, replaced, missing_modules):
    real_import = builtins.__import__

    def restricted_import(name, globals=None, locals=None, fromlist=(), level=0):
        module = real_import(name, globals, locals, fromlist, level)
        if not _is_atolls(globals or {}):
            return module
        if name in missing_modules:
            raise ModuleNotFoundError(f"No module named {name!r} on this system")
        if name in missing or name in replaced:
            return _RestrictedModule(module, missing.get(name, ""), replaced.get(name, {}))
        return module

    builtins.__import__ = restricted_import


def _is_hidden(path):
    """Whether atoll itself asks for something in /proc or the like. psutil may."""
    if not (isinstance(path, str | Path) and str(path).startswith(_LINUX_FOLDERS)):
        return False
    frame = sys._getframe()
    while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (__name__.partition(".")[0], "pathlib"):
        if frame.f_code is _files_in_use.__code__:
            return False
        frame = frame.f_back
    return bool(frame) and _is_atolls(frame.f_globals)


def _without_linux_folders(function, /, *arguments, **options):
    if arguments and _is_hidden(arguments[0]):
        raise FileNotFoundError(errno.ENOENT, "No such file on this system", str(arguments[0]))
    return function(*arguments, **options)


def _files_in_use(root):
    """The inodes of the files that this process has open or mapped."""
    paths = {f"/proc/self/fd/{name}" for name in os.listdir("/proc/self/fd")}  # noqa: PTH208
    paths |= {line[line.index(root) :] for line in Path("/proc/self/maps").read_text().splitlines() if root in line}
    inodes = set()
    for path in paths:
        with suppress(OSError):
            status = Path(path).stat()
            if stat.S_ISREG(status.st_mode):
                inodes.add((status.st_dev, status.st_ino))
    return inodes


class _WindowsFileRules:
    """What Python's audit events can show. It sees only the files that this process has open."""

    def __init__(self, root):
        self._root = str(root)
        self._locked = set()

    def audit(self, event, arguments):
        if event in ("os.remove", "os.rmdir"):
            self._refuse_if_in_use(self._below_root(*arguments))
        elif event == "os.rename":
            target = self._below_root(arguments[1], arguments[3])
            self._refuse_if_in_use(self._below_root(arguments[0], arguments[2]))
            self._refuse_if_in_use(target)
            if target and target.is_dir():
                raise PermissionError(errno.EACCES, "Windows replaces no folder", str(target))
        elif event == "os.symlink" and self._below_root(*arguments[1:]):
            raise OSError(errno.EINVAL, "A required privilege is not held by the client")
        elif event in ("open", "os.mkdir") and (path := self._below_root(arguments[0])):
            if re.search(r'[<>:"|?*\\]|[. ](/|$)', str(path)):
                raise OSError(errno.EINVAL, "The file name is not valid on Windows", str(path))
            if path in self._locked and path.exists() and path.stat().st_size:
                raise PermissionError(errno.EACCES, "Another handle has locked a portion of the file", str(path))

    def lock_descriptor(self, descriptor, **options):
        import filelock

        self._locked.add(Path(f"/proc/self/fd/{descriptor}").readlink())
        return filelock.lock_descriptor(descriptor, **options)

    def _below_root(self, name, folder_descriptor=-1):
        if not isinstance(name, str | Path):
            return None
        folder = Path.cwd() if folder_descriptor < 0 else Path(f"/proc/self/fd/{folder_descriptor}").readlink()
        path = os.path.normpath(folder / name)
        return Path(path) if path.startswith(self._root) else None

    def _refuse_if_in_use(self, path):
        if not (path and os.path.lexists(path)):
            return
        in_use = _files_in_use(self._root)
        for each in [path, *(path.rglob("*") if path.is_dir() else ())]:
            with suppress(FileNotFoundError):
                status = each.lstat()
                if (status.st_dev, status.st_ino) in in_use:
                    raise PermissionError(errno.EACCES, "The file is being used by a process", str(each))


class _WindowsMapping(mmap.mmap):
    def __new__(cls, fileno, length, access=mmap.ACCESS_DEFAULT, offset=0):
        return super().__new__(cls, fileno, length, access=access, offset=offset)

    @property
    def madvise(self):
        raise AttributeError("Windows has no madvise")


def _windows_replacements(rules):
    def open_no_folder(path, *arguments, **options):
        if Path(path).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied", str(path))
        return os.open(path, *arguments, **options)

    def flush_only_writable(descriptor):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY:
            raise OSError(errno.EBADF, "Bad file descriptor")
        os.fsync(descriptor)

    def select_only_sockets(*arguments):
        for each in (each for listed in arguments[:3] for each in listed):
            if not stat.S_ISSOCK(os.fstat(each if isinstance(each, int) else each.fileno()).st_mode):
                raise OSError(errno.ENOTSOCK, "An operation was attempted on something that is not a socket")
        return select.select(*arguments)

    def load_only_by_name(name):
        return ctypes.CDLL(os.fspath(name))

    def coarse(clock):
        return lambda: int(clock() * _TICKS_PER_S) / _TICKS_PER_S

    kernel32 = SimpleNamespace(VirtualUnlock=lambda address, size: 0)
    return {
        "os": {"name": "nt", "open": open_no_folder, "fsync": flush_only_writable},
        "select": {"select": select_only_sockets},
        "signal": {"SIGBREAK": signal.SIGQUIT},
        "subprocess": {"CREATE_NEW_PROCESS_GROUP": _NEW_PROCESS_GROUP},
        "mmap": {"mmap": _WindowsMapping},
        "ctypes": {"CDLL": load_only_by_name, "windll": SimpleNamespace(kernel32=kernel32)},
        "time": {name: coarse(getattr(time, name)) for name in ("time", "monotonic", "thread_time", "process_time")},
        "filelock": {"lock_descriptor": rules.lock_descriptor},
    }


def _restrict_the_whole_process(rules):
    real_open = io.open
    real_rename = os.rename
    real_popen = subprocess.Popen.__init__

    def open_with_windows_defaults(file, mode="r", buffering=-1, encoding=None, errors=None, newline=None, **options):
        if isinstance(file, str | Path) and "opener" not in options and Path(file).is_dir():
            raise PermissionError(errno.EACCES, "Permission denied", str(file))
        if "b" not in mode:
            encoding = "cp1252" if encoding in (None, "locale") else encoding
            newline = "\r\n" if newline is None and "r" not in mode and "+" not in mode else newline
        return real_open(file, mode, buffering, encoding, errors, newline, **options)

    def rename_to_a_new_name(source, target, **options):
        if os.path.lexists(target):
            raise FileExistsError(errno.EEXIST, "Cannot create a file when that file already exists", str(target))
        real_rename(source, target, **options)

    def popen(process, *arguments, creationflags=0, start_new_session=False, pass_fds=(), **options):
        assert not pass_fds, "pass_fds not supported on Windows."
        real_popen(process, *arguments, start_new_session=bool(creationflags & _NEW_PROCESS_GROUP), **options)

    def not_implemented(*_):
        raise NotImplementedError

    sys.addaudithook(rules.audit)
    io.open = builtins.open = open_with_windows_defaults
    os.rename = rename_to_a_new_name
    subprocess.Popen.__init__ = popen
    asyncio.SelectorEventLoop.add_reader = asyncio.SelectorEventLoop.add_signal_handler = not_implemented
    del signal.alarm
    # Windows gives Ctrl-C to another thread, so it wakes no main thread that waits for a lock.
    threading.Thread(target=threading.Event().wait, daemon=True).start()
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGINT])
