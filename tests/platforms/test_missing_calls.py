"""mypy knows what each system's standard library lacks, also on paths that no test takes."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
_MISSING = re.compile(
    r'src/atoll/(\S+):\d+: error: (?:Module(?: "\w+")? has no attribute|"socket" has no attribute|Name) "(\w+)"'
)
_ONLY_ON_LINUX = {
    "core/contention.py": {"sysconf", "sched_getaffinity", "getpriority", "PRIO_PROCESS"},
    "runtime/supervisor.py": {"fork"},
    "serving/sampling/grammar.py": {"send_fds"},
    "serving/sampling/grammar_process.py": {"SIGCHLD", "recv_fds", "fork"},
}
"""Names in functions whose callers check the system."""
_ONLY_WITH_SEVERAL_PROCESSES = {
    "net/collectives/multipath/relay.py": {"poll", "POLLIN", "POLLOUT"},
    "net/transport/sockets.py": {"poll"},
    "net/transport/tls.py": {"POLLIN", "POLLOUT", "sendmsg"},
    "runtime/oom.py": {"SIGKILL"},
    "serving/workers/channel.py": {"sched_yield"},
}
"""`config/platforms.py` refuses those on Windows."""


@pytest.mark.slow
@pytest.mark.parametrize("system", ["darwin", "win32"])
def test_no_code_that_runs_there_uses_what_a_system_lacks(system):
    # Without the other packages it takes seconds. It then finds many false errors, of other kinds.
    flags = ["--platform", system, "--no-site-packages", "--cache-dir", f".mypy_cache/{system}"]
    report = subprocess.run([sys.executable, "-m", "mypy", *flags], cwd=ROOT, capture_output=True, text=True).stdout
    missing = set(_MISSING.findall(report))
    assert ("core/contention.py", "sched_getaffinity") in missing, report
    unreached = _ONLY_ON_LINUX | (_ONLY_WITH_SEVERAL_PROCESSES if system == "win32" else {})
    assert sorted((file, name) for file, name in missing if name not in unreached.get(file, ())) == []
