"""Files that hold passwords."""

from pathlib import Path

from handrail.dev.processes import StackError


def private_directory(directory: Path) -> Path:
    try:
        directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        directory.chmod(0o700)
    except OSError as error:
        raise StackError(f"Cannot keep the servers' data in {directory}: {error}") from error
    return directory.absolute()


def write_private(file: Path, text: str) -> None:
    # Renamed into place, so an interruption leaves no half-written file.
    draft = file.with_name(f"{file.name}.new")
    draft.touch(mode=0o600)
    draft.write_text(text)
    draft.replace(file)
