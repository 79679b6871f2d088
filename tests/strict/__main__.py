"""`PYTHONPATH=tests python -m strict COMMAND...` runs a command with the strict device installed."""

import os
import sys

from strict.install import environment

os.execvpe(sys.argv[1], sys.argv[1:], os.environ | environment())
