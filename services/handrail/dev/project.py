"""What `handrail dev` keeps in a project's `.handrail/`, beside the servers' data."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from handrail.client.clients import DEV_FILE
from handrail.dev.files import private_directory, write_private


class DevDirectory:
    def __init__(self, project: Path) -> None:
        self._note = project / DEV_FILE
        self.path = private_directory(self._note.parent)
        self.logs = self.path / "logs"
        write_private(self.path / ".gitignore", "*\n")

    def dev_key(self) -> str:
        """The same on every start, so that a script which was given it goes on working."""
        file = self.path / "key"
        if not file.exists():
            write_private(file, secrets.token_hex(16))
        return file.read_text().strip()

    @contextmanager
    def announced(self, stack: Mapping[str, object]) -> Iterator[None]:
        """Let `find_dev_stack` find the stack while it runs."""
        try:
            write_private(self._note, json.dumps(stack, indent=2))
            yield
        finally:
            self._note.unlink(missing_ok=True)
