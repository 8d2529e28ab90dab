"""What differs between operating systems. `posix.py` and `windows.py` give the same names; the first explains them."""

import sys

if sys.platform == "win32":
    from lpigd_dist.system.windows import *  # noqa: F403
else:
    from lpigd_dist.system.posix import *  # noqa: F403
