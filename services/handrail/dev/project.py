"""Manages the files that `handrail dev` keeps in a project's `.handrail/` directory."""

import json
import secrets
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from handrail.client.clients import DEV_FILE
from handrail.dev.files import private_directory, write_private


class DevDirectory:
    """Creates a project's `.handrail/` directory, which is private and ignored by Git."""

    def __init__(self, project: Path) -> None:
        self._stack_file = project / DEV_FILE
        self.path = private_directory(self._stack_file.parent)
        self.logs = self.path / "logs"
        write_private(self.path / ".gitignore", "*\n")

    def dev_key(self) -> str:
        """Returns the dev key. It is stored, so scripts that use it still work after a restart."""
        file = self.path / "key"
        if not file.exists():
            write_private(file, secrets.token_hex(16))
        return file.read_text().strip()

    @contextmanager
    def announced(self, stack: Mapping[str, object]) -> Iterator[None]:
        """Writes the file that `find_dev_stack` reads, and deletes it when the block ends."""
        try:
            write_private(self._stack_file, json.dumps(stack, indent=2))
            yield
        finally:
            self._stack_file.unlink(missing_ok=True)
