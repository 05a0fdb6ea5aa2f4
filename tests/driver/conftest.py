import pytest
from call_log import CallLog

from tools import absent_gpu


@pytest.fixture
def log(capfd):
    yield (opened := CallLog(capfd))
    opened.read()  # a later test may use a kernel that this one built


@pytest.fixture(scope="module")
def runtime():
    with absent_gpu.serving_cpu_tensors() as opened:
        yield opened


@pytest.fixture(autouse=True)
def _note_what_runs():
    """No kernel runs here, so the summary must not count these tests for the CPU device."""
