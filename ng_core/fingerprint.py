"""What decides a run's results, and whether a stored run had the same. No I/O."""

from collections.abc import Iterator
from typing import Self

from pydantic import BaseModel, ConfigDict, Field

from ng_core.config.embedded_secrets import embedded_secrets, mask_embedded
from ng_core.config.tree import map_leaves
from ng_core.jsontext import Json, dumps, loads
from ng_core.scrubbing import MASK, Scrubber

# Ends the name of an entry that stands for files. A start may find only some of them, such as the tasks within a limit.
DIGEST = " (digest)"
# The digest of a path with nothing behind it. What appears there later is the run's own output.
NOT_THERE = "not there"


class WatchedPath(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)

    path: str
    digest: str
    # Whether only the server's own process reads it, and only to import it.
    is_code: bool = False


class Fingerprint(BaseModel):
    model_config = ConfigDict(defer_build=True, frozen=True)

    # Settings with their defaults, and digests. A run stores these.
    values: Json = Field(default_factory=dict)
    # The settings that are not at their defaults, without the defaults inside them.
    chosen: Json = Field(default_factory=dict)
    # The settings that only say where something is, each with the entry of its digest. That alone must stay the same.
    places: dict[str, str] = Field(default_factory=dict)
    # Of a server: where the files behind its entries are, and the paths among them that take results.
    paths: dict[str, WatchedPath] = Field(default_factory=dict)
    results: list[str] = Field(default_factory=list)
    # Whether a run must ask the server for changes as it goes.
    is_watched: bool = False

    @classmethod
    def of_parts(cls, parts: dict[str, "Fingerprint"], scrub: Scrubber) -> Self:
        """Each part's entries with its key before them, as they are read back from a file."""

        def joined(form: str) -> Json:
            flat = {key + name: value for key, part in parts.items() for name, value in getattr(part, form).items()}
            return dict(loads(dumps(map_leaves(flat, lambda _, v: scrub(v) if isinstance(v, str) else v))))

        places = {key + name: key + entry for key, part in parts.items() for name, entry in part.places.items()}
        return cls(values=joined("values"), chosen=joined("chosen"), places=places)

    def changes_from(self, stored: Json) -> list[str]:
        """In words. A setting that the stored run does not name was at its default.

        That is how format 1 is read, which held only what was chosen, and also a run from before a setting existed.
        """
        # An older run may hold secrets that are masked today.
        stored, values = (mask_embedded(tree, embedded_secrets(tree)) for tree in (stored, self.values))
        found_again = {name for name, entry in self.places.items() if stored.get(entry) == values[entry] != NOT_THERE}
        return list(_changes("", stored, values, self.chosen, found_again))

    def after(self, stored: Json) -> Json:
        """What a run that continues the stored one must store."""
        return self.values | {name: digest for name, digest in stored.items() if name.endswith(DIGEST)}


def _changes(prefix: str, stored: Json, values: Json, chosen: Json, found_again: set[str]) -> Iterator[str]:
    for name in stored | values:
        if prefix + name in found_again:
            continue
        # A digest may have taken a chosen setting's place among the values.
        old = stored.get(name, ...)
        new = values.get(name, chosen.get(name, ...))
        if _as_words(old) == _as_words(new) or (name not in stored and name not in chosen):
            continue
        if name.endswith(DIGEST):
            if name in values and old != NOT_THERE:
                yield f"{prefix}{name.removesuffix(DIGEST)} has changed; its digest was {old}"
        elif type(old) is type(new) is dict or (type(old) is type(new) is list and len(old) == len(new)):
            yield from _changes(
                f"{prefix}{name}.", _members(old), _members(new), _members(chosen.get(name)), found_again
            )
        else:
            yield f"{prefix}{name} was {_shown(old)} and is now {_shown(new)}"


def _as_words(value: object) -> object:
    """A command line with a secret is stored as it was written, where a number is not yet a word."""
    return list(map(str, value)) if isinstance(value, list) and MASK in str(value) else value


def _members(value: object) -> Json:
    if isinstance(value, list):
        return {str(index): member for index, member in enumerate(value)}
    return value if isinstance(value, dict) else {}


def _shown(value: object) -> str:
    return "unset" if value is ... else dumps(value).decode()[:120]
