"""How a report prints what it skipped."""

from collections import Counter
from collections.abc import Callable, Mapping


def lines(skipped: Mapping[str, str], shown: Callable[[str], str] = str) -> list[str]:
    """Returns a line for each reason, the commonest first, with the first place that it holds for."""
    examples = {reason: place for place, reason in reversed(list(skipped.items()))}
    return [
        f"\n  {shown(examples[reason])}{f' and {count - 1} more' if count > 1 else ''}: {reason}"
        for reason, count in Counter(skipped.values()).most_common()
    ]
