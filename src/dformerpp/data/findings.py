"""What is wrong with a dataset, gathered so that it can all be said at once."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from dformerpp.console import log
from dformerpp.errors import InputError, listing


@dataclass
class Finding:
    message: str
    """The cause and the fix. It names the first few of `files`."""
    files: list[str] = field(default_factory=list)
    is_fault: bool = True
    """False for a warning: something that may be intended."""

    def __str__(self) -> str:
        return self.message


class Findings:
    def __init__(self) -> None:
        self._groups: dict[str, Finding] = {}
        self._alike: set[str] = set()

    def fault(self, message: str, files: Iterable[object] = ()) -> None:
        """`{files}` in the message becomes the first few of them."""
        self._add(message, files, is_fault=True)

    def warn(self, message: str, files: Iterable[object] = ()) -> None:
        self._add(message, files, is_fault=False)

    def _add(self, message: str, files: Iterable[object], *, is_fault: bool) -> None:
        names = [str(file) for file in files]
        if names or "{files}" not in message:
            message = message.replace("{files}", listing(names))
            self._groups[message] = Finding(message, names, is_fault)

    def frame_fault(self, error: InputError, files: Iterable[object]) -> None:
        """Groups the errors that differ only in which frame's `files` they name."""
        message = pattern = str(error)
        named = sorted((name for name in map(str, files) if name in message), key=message.index)
        for name in named:
            pattern = pattern.replace(name, "\0")
        self._groups.setdefault(pattern, Finding(message)).files.extend(named[:1])
        self._alike.add(pattern)

    @contextmanager
    def noting(self, *files: object) -> Iterator[None]:
        """Takes an `InputError` in the block as a fault, and goes on after it."""
        try:
            yield
        except InputError as error:
            self.fault(str(error), files)

    def all(self) -> list[Finding]:
        """Faults first."""
        found = [
            Finding(f"{each.message} The same goes for {listing(each.files[1:])}.", each.files)
            if key in self._alike and len(each.files) > 1
            else each
            for key, each in self._groups.items()
        ]
        return sorted(found, key=lambda finding: not finding.is_fault)

    def require_none(self) -> None:
        """Raises one error for all the faults. Without any, logs the warnings."""
        found = self.all()
        faults = [finding for finding in found if finding.is_fault]
        if len(faults) > 1:
            raise InputError(f"There are {len(faults)} faults:\n  " + listing(faults, 20, "\n  "))
        if faults:
            raise InputError(str(faults[0]))
        for finding in found:
            log.warning(finding)
