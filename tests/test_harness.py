"""The table of cases, on every backend and device."""

import pytest

from xpunorm import testing


@pytest.mark.parametrize("case", testing.cases(), ids=lambda case: case.name)
def test_case(case, backend, device):
    try:
        testing.check(case, backend, device)
    except testing.SkipCase as reason:
        pytest.skip(str(reason))
