"""The cross-vendor harness: one table of cases, float64 references and the contract's tolerances.

for backend, device in pairs():
    for case in cases():
        check(case, backend, device)
"""

from ._case import Case, SkipCase
from ._check import check, pairs
from ._table import cases

__all__ = ["Case", "SkipCase", "cases", "check", "pairs"]
