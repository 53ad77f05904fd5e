import shutil

import psutil
import pytest
from studio_client import Studio

from latentloom.studio.jobs import jobs_in
from latentloom.system.shipped import DEMO_SUBJECT


@pytest.fixture
def studio(tmp_path):
    """Its folder has the demo's images under photos/, and its neighbor is out of bounds."""
    shutil.copytree(DEMO_SUBJECT, tmp_path / "home/photos")
    shutil.copytree(DEMO_SUBJECT, tmp_path / "outside")
    yield (studio := Studio(tmp_path / "home"))
    studio.process.kill()
    for job in jobs_in(studio.home / ".latentloom/jobs"):
        if job.is_active:
            psutil.Process(job.facts["pid"]).kill()
