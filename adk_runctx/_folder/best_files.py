"""The `best_` files, which hold the prompts to use. The user may edit them."""

from pathlib import Path

from .._core.candidates import Prompts, digest, normalized
from .._record.record import JobRecord
from .._record.verdict import prompts_to_use
from . import formats

Files = dict[str, bytes | None]
"""The contents of files, by name. `None` removes a file."""

BESIDE_AN_EDIT = ".new"
"""The suffix under which the job writes a file that the user has edited."""


def best_files(record: JobRecord) -> Files:
    """Return the files that hold the prompts to use. A comparison has none."""
    return {} if record.is_a_comparison else files_holding(prompts_to_use(record), record)


def files_holding(prompts: Prompts, record: JobRecord) -> Files:
    seed = record.seed_prompts
    changes = prompts.changes_from(seed)
    # `None` removes the file of an agent that only an earlier best candidate changed.
    by_agent: dict[str, str | None] = dict.fromkeys(seed.agents) | changes.agents
    skills = formats.as_json(changes.skills) if changes.skills else None
    files: Files = {formats.BEST_SKILLS: skills}
    if record.target_spec.is_root_only:
        files[formats.BEST_PROMPT] = _encoded(changes.prompt)
    else:
        by_agent |= record.target_spec.instructions_in(prompts)
    for name, text in by_agent.items():
        files[f"{formats.BEST_PROMPTS}/{name}.txt"] = None if text is None else _encoded(text)
    return files


def _encoded(text: str) -> bytes:
    return text.encode(errors="backslashreplace")


def is_a_best_file(name: str) -> bool:
    return name.startswith("best_")


def content_digest(content: bytes) -> str:
    """An editor's byte-order mark, line ends and final newline are no edit."""
    return digest(normalized(content.decode("utf-8-sig", "backslashreplace")))


def is_edited(path: Path, own: list[str]) -> bool:
    """Whether the file holds something else than a content with one of the job's `own` digests."""
    try:
        return content_digest(path.read_bytes()) not in own
    except OSError as error:
        return isinstance(error, PermissionError)
