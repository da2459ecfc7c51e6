"""One decision on one row: how it is written, and how two people's changes to it are merged."""

import re
from typing import NamedTuple

from conesep_lib.errors import ConeSepError

FORMS = "keep, drop, exchange, proposal, text: NEW TEXT, target: PATH, or text: NEW TEXT; target: PATH"
PATTERNS = (
    r"(?P<action>keep|drop|exchange|)",
    r"text\s*:\s*(?P<text>\S.*?)(?:[;,\n]\s*target\s*:\s*(?P<target>\S.*))?",
    r"target\s*:\s*(?P<target>\S.*?)(?:[;,\n]\s*text\s*:\s*(?P<text>\S.*))?",
)


class Decision(NamedTuple):
    """Either an action, or a new text, a new target or both. With every field empty, the row is undecided."""

    action: str = ""
    text: str = ""
    target: str = ""  # a path, as the row would write it
    picture: str = ""  # the digest of that file, by which it is found again under another name

    @classmethod
    def parse(cls, written: str) -> "Decision":
        for pattern in PATTERNS:
            if found := re.fullmatch(pattern, written.strip(), re.IGNORECASE | re.DOTALL):
                decision = cls(**{name: value.strip() for name, value in found.groupdict("").items()})
                return decision._replace(action=decision.action.lower())
        raise ConeSepError(f"{written.strip()[:40]!r} is not a decision. Write {FORMS}.")

    def __str__(self) -> str:
        repairs = {"text": self.text, "target": self.target}
        return self.action or "; ".join(f"{part}: {value}" for part, value in repairs.items() if value)

    def fields_to_set(self) -> dict[str, str]:
        """A new text leaves an earlier new target in place, and the reverse. Anything else replaces the whole."""
        if self.text or self.target:
            return {name: value for name, value in self._asdict().items() if value} | {"action": ""}
        return self._asdict()


def merge(base: Decision, ours: Decision, theirs: Decision) -> dict[str, str] | None:
    """The fields to set in `ours`, given that someone else changed `base` into `theirs`. None for a conflict.

    Taking a decision back never conflicts: it gives way to whatever the other side decided.
    """
    if theirs == base:
        return {}
    if not any(ours):
        return theirs.fields_to_set()
    changed = {name: new for name, old, new in zip(Decision._fields, base, theirs, strict=True) if new != old}
    both = ours._replace(**changed)
    disputed = any(getattr(ours, name) not in (getattr(base, name), new) for name, new in changed.items())
    if disputed or (both.action and (both.text or both.target)):
        return None if any(theirs) else {}
    if theirs.action:
        return theirs.fields_to_set()
    return changed | {"action": ""} if any(changed.values()) else changed
