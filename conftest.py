"""`@pytest.mark.ranks(3, 4)` runs a test's body on every rank of a world of each size."""

import inspect

import hypothesis
import pytest
import torch

from tests.pool import Pool

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(hypothesis.HealthCheck),
)
hypothesis.settings.load_profile("seeded")
torch.set_num_threads(1)
_pool = Pool()


def pytest_configure(config):
    config.addinivalue_line("markers", "ranks(*sizes): run on every rank of these worlds")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("ranks"):
        if "ranks" not in metafunc.fixturenames:
            metafunc.fixturenames.append("ranks")
        metafunc.parametrize("ranks", marker.args, ids=[f"{size}ranks" for size in marker.args])


@pytest.hookimpl(tryfirst=True)
def pytest_pyfunc_call(pyfuncitem):
    if not pyfuncitem.get_closest_marker("ranks"):
        return None
    names = inspect.signature(pyfuncitem.function).parameters
    keywords = {name: pyfuncitem.funcargs[name] for name in names}
    _pool.run(pyfuncitem.callspec.params["ranks"], pyfuncitem.function, keywords)
    return True


@pytest.fixture
def pool():
    return _pool


def pytest_sessionfinish():
    _pool.stop()
    _pool.folder.cleanup()
