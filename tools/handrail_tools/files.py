"""Provides tools that read one folder. They follow no symbolic links, so they cannot leave it."""

import codecs
import errno
import os
import stat
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path, PurePosixPath
from typing import Annotated, Any

from pydantic import Field

import handrail

Offset = Annotated[int, Field(ge=0, lt=2**63)]

_FOLDER_FLAGS = os.O_RDONLY | os.O_DIRECTORY


class Folder:
    """Makes tools for the files under `root`. Its methods take the settings of `handrail.tool`.

    With `per_tenant`, each tenant sees only the subfolder that has its name.
    """

    def __init__(self, root: str | Path, *, per_tenant: bool = False) -> None:
        self._root = Path(root).resolve()
        self._per_tenant = per_tenant
        if not self._root.is_dir():
            raise ValueError(f"there is no folder {self._root}")

    def lister(self, page: int = 50, **settings: Any) -> handrail.Tool:
        """Returns a tool that lists a folder, `page` names at a time."""

        def list_files(ctx: handrail.Context, folder: str = ".", offset: Offset = 0) -> object:
            """List a folder. The names of folders end with /.

            Args:
                folder: Such as reports/2026.
                offset: The `next_offset` of the page before.
            """
            with self._open(ctx, folder, _FOLDER_FLAGS) as opened, os.scandir(opened) as entries:
                names = sorted(
                    os.fsencode(entry.name).decode(errors="replace") + "/" * entry.is_dir()
                    for entry in entries
                    if not entry.is_symlink()
                )
            end = offset + page
            return {"names": names[offset:end], "next_offset": end if end < len(names) else None}

        defaults: Any = {"level": "read", "max_items": page, "max_chars": 300 * page}
        return handrail.tool(list_files, **defaults | settings)

    def reader(self, page: int = 4000, **settings: Any) -> handrail.Tool:
        """Returns a tool that reads a text file, `page` bytes at a time."""
        if page < 4:
            raise ValueError("a page must hold at least one character, which may have 4 bytes")

        def read_file(ctx: handrail.Context, path: str, offset: Offset = 0) -> object:
            """Read a page of a text file.

            Args:
                path: Such as reports/2026/may.txt.
                offset: The `next_offset` of the page before.
            """
            with self._open(ctx, path, os.O_RDONLY) as opened:
                if not stat.S_ISREG(os.fstat(opened).st_mode):
                    raise handrail.ToolError(f"{path!r} is not a file")
                data = os.pread(opened, page + 1, offset)
            if b"\0" in data:
                raise handrail.ToolError(f"{path!r} is not text in UTF-8")
            is_last_page = len(data) <= page
            decoder = codecs.getincrementaldecoder("utf-8")("replace")
            text = decoder.decode(data[:page], final=is_last_page)
            # If the page ends inside a character, the next page starts with that character.
            end = offset + page - len(decoder.getstate()[0])
            return {"text": text, "next_offset": None if is_last_page else end}

        defaults: Any = {"level": "read", "max_chars": 2 * page + 100}
        return handrail.tool(read_file, **defaults | settings)

    @contextmanager
    def _open(self, ctx: handrail.Context, path: str, flags: int) -> Iterator[int]:
        """Opens a path under the root, and yields its file descriptor.

        Each part of the path is opened separately, so even a link created meanwhile is refused.
        """
        parts = PurePosixPath(path).parts
        if path.startswith("/") or ".." in parts or "\0" in path:
            raise handrail.ToolError(f"{path!r} must be a relative path without ..")
        names = [ctx.tenant if self._per_tenant else ".", *parts]
        with ExitStack() as opened:
            try:
                fd = os.open(self._root, _FOLDER_FLAGS)
                opened.callback(os.close, fd)
                for depth, name in enumerate(names, 1):
                    mode = flags if depth == len(names) else _FOLDER_FLAGS
                    # Without O_NONBLOCK, opening a named pipe would wait for a writer.
                    fd = os.open(name, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=fd)
                    opened.callback(os.close, fd)
            except OSError as error:
                reason = "links are not followed" if error.errno == errno.ELOOP else error.strerror
                raise handrail.ToolError(f"cannot open {path!r}: {reason}") from None
            yield fd
