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
