"""The rules of `--max-loss`, which shows that a candidate is good enough.

It goes by the interval's lower end, so unlike `not-worse` it fails when there is too little
evidence. Whatever could flatter the candidate is left out in turn, and the lowest bound holds.
"""

from bisect import bisect_left

from .gain import gain_of
from .record import JobRecord
from .verdict import cases_lost_to_an_outage, gain_on, is_above_noise

_MOST_CASES = 1_000_000


def most_lost(comparison: JobRecord) -> float | None:
    """Return the largest loss that the intervals allow, or `None` if no case can tell."""
    seed, best = comparison.seed.compared, comparison.best.compared
    cases, seen = comparison.paired_cases, set(comparison.seen_cases)
    unseen = [case for case in cases if case not in seen]
    # A case that an error cost the baseline cannot show a loss, whatever the candidate did.
    spoiled = {*seed.errors, *seed.tool_errors, *cases_lost_to_an_outage(comparison)}
    sound = [case for case in unseen if case not in spoiled or seed.cases[case] >= 1]
    gains = [gain_on(each, comparison) for each in (cases, unseen, sound)]
    if None in gains or not any(best.cases[case] for case in sound):
        return None
    losses = [-gain.low for gain in gains if gain]
    # A prompt of unknown origin may have memorized the other rows, which would hide a loss.
    held_out = set(comparison.held_out).intersection(sound)
    if gain := gain_on(held_out, comparison):
        others = [best.cases[case] - seed.cases[case] for case in sound if case not in held_out]
        losses.append(-(gain.low if is_above_noise(others) else gain.difference))
    return max(losses)


def allows(points: float, loss: float) -> bool:
    return 100 * loss <= points + 1e-9


def cases_needed(points: float) -> int | None:
    """Return how many cases it takes to pass the gate if both sides score the same on each."""
    # The bound for n equal scores has this closed form, which `gain_of` exceeds by a trace.
    sizes = range(1, _MOST_CASES)
    index = bisect_left(sizes, True, key=lambda n: allows(points, 1 - 0.025 ** (1 / n)))
    for size in sizes[index:]:
        if (gain := gain_of([(1, 1)] * size)) and allows(points, -gain.low):
            return size
    return None
