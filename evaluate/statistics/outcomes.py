"""The rule that turns a difference and its interval into worse, better, none or unknown."""

from bigfair.evaluate.results import Difference

# An interval around zero means "no effect" only if both its ends lie within these.
SMALLEST_GAP = 0.01
SMALLEST_CHANGE = 0.0035  # the unfairness that the paper reports

FEWEST_USERS = 30  # Resampling fewer says little about the spread, however narrow it comes out.
_SPREAD_OF_ONE_AUC = 0.29  # that of a click at a uniformly random rank


def outcome_of(effect: Difference, users: int, margin: float) -> str:
    """A positive effect is better."""
    if effect.interval is None or users < FEWEST_USERS:
        return "unknown"
    low, high = effect.interval
    if low > 0:
        return "better"
    if high < 0:
        return "worse"
    return "none" if -margin <= low and high <= margin else "unknown"


def users_needed(effect: Difference, users: int, margin: float) -> int:
    """To tell, if the effect stays as it is. An interval narrows with the square root of the users."""
    if effect.interval is None or effect.difference is None or users < FEWEST_USERS:
        needed = (1.96 * _SPREAD_OF_ONE_AUC / margin) ** 2
    else:
        # Either the interval leaves zero, or it comes to lie within the margin.
        size, (low, high) = abs(effect.difference), effect.interval
        needed = users * ((high - low) / 2 / max(size, margin - size)) ** 2
    return max(int(float(f"{needed:.2g}")), users + 1)
