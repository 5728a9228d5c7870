import shutil

import installations
import pytest

OLDEST, NEWEST = installations.tested_torches()
SLOW = [("wheel", OLDEST), ("wheel", NEWEST), ("git", OLDEST), ("git", NEWEST), ("uv", NEWEST)]


def pytest_configure(config):
    config.addinivalue_line("markers", "pip: downloads torch, and builds Halay with an installer")


@pytest.fixture(
    scope="session",
    params=[
        pytest.param(("build", None), id="build"),
        *(pytest.param(each, id="-".join(each), marks=pytest.mark.pip) for each in SLOW),
    ],
)
def installed(request, tmp_path_factory):
    route, torch = request.param
    place = installations.Installation(tmp_path_factory.mktemp(route), route, torch)
    try:
        getattr(installations, f"from_{route}")(place)
        yield place
    finally:
        shutil.rmtree(place.folder)


@pytest.fixture
def by_installer(installed):
    if installed.route == "build":
        pytest.skip("no installer has made this one")
    return installed
