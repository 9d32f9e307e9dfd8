"""Tools for the files under one folder. They follow no link, so none can lead out of it."""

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

_FOLDER = os.O_RDONLY | os.O_DIRECTORY


class Folder:
    """Its methods make tools, and take the settings of `handrail.tool`.

    With `per_tenant`, each tenant sees only the subfolder that has its name.
    """

    def __init__(self, root: str | Path, *, per_tenant: bool = False) -> None:
        self._root, self._per_tenant = Path(root).resolve(), per_tenant
        if not self._root.is_dir():
            raise ValueError(f"there is no folder {self._root}")

    def lister(self, page: int = 50, **settings: Any) -> handrail.Tool:
        def list_files(ctx: handrail.Context, folder: str = ".", offset: Offset = 0) -> object:
            """List a folder. The names of folders end with /.

            Args:
                folder: Such as reports/2026.
                offset: The `next_offset` of the page before.
            """
            with self._open(ctx, folder, _FOLDER) as opened, os.scandir(opened) as entries:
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
        """`page` is in bytes."""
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
            last, decoder = len(data) <= page, codecs.getincrementaldecoder("utf-8")("replace")
            text = decoder.decode(data[:page], final=last)
            end = offset + page - len(decoder.getstate()[0])  # A split character starts the next.
            return {"text": text, "next_offset": None if last else end}

        defaults: Any = {"level": "read", "max_chars": 2 * page + 100}
        return handrail.tool(read_file, **defaults | settings)

    @contextmanager
    def _open(self, ctx: handrail.Context, path: str, flags: int) -> Iterator[int]:
        """One name at a time, so that a link put in place meanwhile is not followed either."""
        parts = PurePosixPath(path).parts
        if path.startswith("/") or ".." in parts or "\0" in path:
            raise handrail.ToolError(f"{path!r} must be a relative path without ..")
        names = [ctx.tenant if self._per_tenant else ".", *parts]
        with ExitStack() as opened:
            try:
                opened.callback(os.close, here := os.open(self._root, _FOLDER))
                for depth, name in enumerate(names, 1):
                    mode = flags if depth == len(names) else _FOLDER
                    # Not blocking, because opening a pipe would wait for its writer.
                    here = os.open(name, mode | os.O_NOFOLLOW | os.O_NONBLOCK, dir_fd=here)
                    opened.callback(os.close, here)
            except OSError as error:
                why = "links are not followed" if error.errno == errno.ELOOP else error.strerror
                raise handrail.ToolError(f"cannot open {path!r}: {why}") from None
            yield here
