"""On the PYTHONPATH of a process that imitates another system, so that the programs which it starts do so too."""

import os

from platforms.imitation import SETTINGS, imitate

imitate(*os.environ[SETTINGS].split(" ", 1))
