"""Generated texts for wardrobe: what differs between two looks, or captions of one."""

from random import Random
from typing import NamedTuple


class Look(NamedTuple):
    category: str
    colour: str
    pattern: str


_WITH_ARTICLE = {"trousers": "a pair of trousers", "ankle boot": "an ankle boot"}
_ADJECTIVES = {
    "horizontal stripes": "horizontally striped",
    "vertical stripes": "vertically striped",
    "dots": "dotted",
    "checks": "checked",
}


def describe_change(old: Look, new: Look, random: Random) -> str:
    """Such as "is teal instead of orange and has no stripes"."""
    clauses = []
    if old.category != new.category:
        was, now = (_WITH_ARTICLE.get(look.category, f"a {look.category}") for look in (old, new))
        clauses.append(random.choice(_replacements("is", was, now)))
    if old.colour != new.colour:
        options = [*_replacements("is", old.colour, new.colour), f"comes in {new.colour}"]
        clauses.append(random.choice(options))
    if old.pattern != new.pattern:
        clauses.append(random.choice(_pattern_clauses(old.pattern, new.pattern)))
    random.shuffle(clauses)
    return " and ".join(filter(None, [", ".join(clauses[:-1]), clauses[-1]]))


def describe_look(look: Look) -> tuple[str, str]:
    """Such as "a coat in red with dots" and "dotted red coat"."""
    garment = _WITH_ARTICLE.get(look.category, f"a {look.category}")
    pattern = "no pattern" if look.pattern == "plain" else look.pattern
    adjective = _ADJECTIVES.get(look.pattern, "plain")
    return f"{garment} in {look.colour} with {pattern}", f"{adjective} {look.colour} {look.category}"


def _replacements(verb: str, was: str, now: str) -> list[str]:
    return [f"{verb} {now}", f"{verb} {now} instead of {was}", f"{verb} {now} rather than {was}"]


def _pattern_clauses(was: str, now: str) -> list[str]:
    if now == "plain":
        return ["is plain", "has no pattern", f"has no {was.split()[-1]}", "is a solid colour"]
    if was == "plain":
        return [f"has {now}", f"is {_ADJECTIVES[now]}", f"is {_ADJECTIVES[now]} instead of plain"]
    return [*_replacements("has", was, now), f"is {_ADJECTIVES[now]}"]
