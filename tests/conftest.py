import os
import sys
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=25, database=None)
settings.load_profile("seeded")

# As in an activated environment: `lpigd` is found, and `python3` is not a version manager's slow shim.
os.environ["PATH"] = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"


@pytest.fixture(scope="session")
def shared_jobs():
    folder = Path(__file__).parents[2] / "shared" / "jobs"
    if not folder.is_dir():
        pytest.skip("needs the reference jobs in ../shared/jobs")
    return folder
