"""Which Ray is installed, and what we may do with it. Nothing here imports Ray."""

import os
import platform
import re
import sys
from importlib.metadata import PackageNotFoundError, version

from lpigd_dist.errors import JobError

# The releases that we start. On each, the tests of `tests/workers/test_ray_releases.py` have traced every socket of
# our nodes. Earlier ones have not passed those tests, and before 2.52 have no tokens.
FIRST_STARTED, LAST_STARTED = (2, 55), (2, 61)


def installed_release() -> str:
    """Raises JobError if there is no Ray."""
    try:
        return version("ray")
    except PackageNotFoundError:
        system = f"Python {platform.python_version()} on {platform.system()} {platform.machine()}"
        raise JobError(
            f"Ray is not installed. It comes with lpigd-dist only where it has wheels, and this is {system}. "
            "Run on `local` or on gRPC servers, or try: pip install 'ray[client]'"
        ) from None


def require_startable() -> None:
    """Raise JobError unless a Ray that we start is known to contact nothing outside, and to demand a token."""
    release = installed_release()
    joining = "To join a cluster that is running, set RAY_ADDRESS or use --on ray://HOST:PORT."
    if os.name != "posix":
        raise JobError(f"lpigd starts no Ray on {platform.system()}. Run on `local`. {joining}")
    if not FIRST_STARTED <= tuple(map(int, re.findall(r"\d+", release)[:2])) <= LAST_STARTED:
        first, last = (f"{major}.{minor}" for major, minor in (FIRST_STARTED, LAST_STARTED))
        raise JobError(
            f"Ray {release} is installed, but lpigd starts only Ray {first} to {last}, which are known to demand a "
            f"token and to contact nothing outside. Run on `local`, or: pip install 'ray[client]=={last}.*'. {joining}"
        )


def main() -> int:
    """For scripts: the exit status is 2, with the reason, if no Ray may be started."""
    try:
        require_startable()
    except JobError as error:
        print(f"lpigd: {error}", file=sys.stderr)
        return 2
    return 0


if __name__ == "__main__":
    sys.exit(main())
