"""A provider's report of the tokens that one request used."""

from collections.abc import Mapping, Sequence
from typing import Annotated

from msgspec import Meta, Struct, convert, structs

from .normalize import MAX_COUNT, whole_number
from .values import UsageCoverage

Count = Annotated[int, Meta(ge=0, le=MAX_COUNT)] | None


class Usage(Struct, frozen=True, gc=False):
    """Token counts, under google-genai's names. One that was not reported is `None`, never 0."""

    prompt_token_count: Count = None
    candidates_token_count: Count = None
    thoughts_token_count: Count = None
    cached_content_token_count: Count = None
    tool_use_prompt_token_count: Count = None
    total_token_count: Count = None

    @property
    def tokens(self) -> int:
        """What a root budget is charged for this report."""
        return charge_for(
            self.prompt_token_count, self.candidates_token_count, self.total_token_count
        )

    @property
    def coverage(self) -> UsageCoverage:
        """Whether the report has a total, only other counters, or nothing."""
        if self.total_token_count is not None:
            return UsageCoverage.VERIFIED
        return UsageCoverage.UNREPORTED if self == NO_USAGE else UsageCoverage.PARTIAL


NO_USAGE = Usage()


def charge_for(prompt: Count, output: Count, total: Count) -> int:
    """Return the reported total, or else the prompt and output counts that are known."""
    return total or min((prompt or 0) + (output or 0), MAX_COUNT)


def read_usage(report: object) -> Usage:
    """Read whatever a provider sent as its usage. This never raises."""
    if report is None:
        return NO_USAGE
    try:
        usage = convert(report.__dict__, Usage)  # Checks an ordinary report in one quick step.
        if usage.total_token_count:
            return usage
    except Exception:
        pass
    # Read the counters one by one, so that a bad counter does not spoil the others.
    usage = Usage(*(_counter(report, name) for name in Usage.__struct_fields__))
    if usage.total_token_count:
        return usage
    # Some clients fill in zeros for what the provider left out.
    usage = structs.replace(usage, total_token_count=None)
    return usage if any(structs.astuple(usage)) else NO_USAGE


def _counter(report: object, name: str) -> Count:
    """Return one counter of a report, or `None` if it is missing or not a valid count."""
    try:
        value = report[name] if isinstance(report, Mapping) else getattr(report, name)
    except Exception:
        return None
    number = whole_number(value)
    return number if number is not None and 0 <= number <= MAX_COUNT else None


def summed(reports: Sequence[Usage]) -> Usage:
    """Add up the reports, counter by counter. A counter that no report has stays `None`."""
    columns = zip(*map(structs.astuple, reports), strict=True)
    return Usage(*(sum_of_known(*counts) for counts in columns))


def sum_of_known(*counts: Count) -> Count:
    known = [count for count in counts if count is not None]
    return min(sum(known), MAX_COUNT) if known else None
