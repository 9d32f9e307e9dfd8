"""Creates files and directories that only their owner can read, because they hold passwords."""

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
    # The file is renamed into place, so an interruption cannot leave it half written.
    temporary = file.with_name(f"{file.name}.new")
    temporary.touch(mode=0o600)
    temporary.write_text(text)
    temporary.replace(file)
