"""Keeps the object files of a checkout's builds, so that an edit compiles only the files that it touches."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from fastexec.cache.folder import digest

_INCLUDE = re.compile(r'^#include "(.+)"', re.MULTILINE)


@dataclass(frozen=True)
class KeptObjects:
    """A folder of object files, each named by a digest of its source, the headers that this reads, and `settings`."""

    folder: Path
    includes: Sequence[Path]
    settings: object

    def place_of(self, source: Path) -> Path:
        """Where the object of this source is, if it has been compiled as it is now."""
        texts: dict[Path, str] = {}
        unread = [source]
        while unread:
            file = unread.pop()
            if file not in texts:
                texts[file] = file.read_text()
                names = _INCLUDE.findall(texts[file])
                headers = (folder / name for name in names for folder in (file.parent, *self.includes))
                unread += [each.resolve() for each in headers if each.is_file()]
        return self.folder / f"{source.stem}-{digest(repr([self.settings, *texts.values()]))[:24]}.o"

    def keep(self, made: Path, source: Path, place: Path) -> Path:
        """Moves a new object to its place, unless the source was edited during the build. Returns where it is."""
        if self.place_of(source) != place:
            return made
        with made.open("rb") as file:
            os.fsync(file.fileno())  # or a crash could leave an empty file under a good name
        self.folder.mkdir(exist_ok=True)
        return made.replace(place)
