"""Finds a program on PATH, or installs it from conda-forge into the user's cache."""

import asyncio
import os
import re
import shutil
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import filelock
import platformdirs

from handrail.dev.processes import StackError

CHANNEL = "conda-forge"


@dataclass(frozen=True)
class Executable:
    """Describes a program that the local stack runs, and how to install it."""

    executable: str
    spec: str
    """The conda-forge package and its tested versions, such as `redis-server 8.*`."""
    advice: str
    """What the user can do when the package cannot be installed."""

    @property
    def variable(self) -> str:
        """Returns the variable that selects another build, such as HANDRAIL_REDIS_SERVER."""
        return "HANDRAIL_" + self.executable.upper().replace("-", "_")

    @property
    def prefix(self) -> Path:
        """Returns the install directory. Its name includes `spec`, so a new spec installs again."""
        return cache_directory() / "programs" / re.sub(r"\W+", "-", self.spec).strip("-")


RABBITMQ = Executable(
    "rabbitmq-server",
    "rabbitmq-server 4.2.*",
    "Install RabbitMQ 4.2 (`brew install rabbitmq`, or your system's rabbitmq-server package) "
    "so that rabbitmq-server and erl are on PATH.",
)
REDIS = Executable(
    "redis-server",
    "redis-server 8.*",
    "Install Redis 8 (`brew install redis`, or your system's redis-server package) "
    "so that redis-server is on PATH.",
)


def cache_directory() -> Path:
    chosen = os.environ.get("HANDRAIL_CACHE") or platformdirs.user_cache_dir("handrail")
    return Path(chosen).expanduser().absolute()


def report(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def missing_package(package: str, action: str, advice: str) -> StackError:
    """Returns the error for a dependency that pyproject.toml lists under `not-in-image`."""
    return StackError(
        f"Cannot {action} without the Python package {package}, which Handrail's container image "
        f"leaves out.\nRun `pip install {package}`, or do without it. {advice}"
    )


@contextmanager
def exclusively(path: Path, activity: str) -> Iterator[None]:
    """Holds a lock on `path` against other processes, and tells the user if it has to wait."""
    lock = filelock.FileLock(f"{path}.lock")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        lock.acquire(blocking=False)
    except filelock.Timeout:
        report(f"Waiting for another process to finish {activity} ...")
        lock.acquire()
    except OSError as error:
        raise StackError(f"{error}. Set HANDRAIL_CACHE to a directory you can write to.") from error
    try:
        yield
    finally:
        lock.release()


def find(program: Executable) -> Path:
    """Returns a program's path, from its environment variable, or PATH, or the cache.

    They are tried in that order. A program that is in none of them is installed into the cache.
    """
    return _from_variable(program) or _on_path(program.executable) or install(program)


def _from_variable(program: Executable) -> Path | None:
    chosen = os.environ.get(program.variable)
    if chosen and not _on_path(chosen):
        raise StackError(f"{program.variable} is {chosen}, which is not a program.")
    return _on_path(chosen) if chosen else None


def _on_path(executable: str) -> Path | None:
    found = shutil.which(executable)
    return Path(found).absolute() if found else None


def is_installed(program: Executable, prefix: Path | None = None) -> bool:
    return ((prefix or program.prefix) / ".complete").exists()


def install(program: Executable, prefix: Path | None = None) -> Path:
    """Returns the program's path in `prefix` or the cache, installing it first if need be."""
    if os.name != "posix":
        raise StackError("The local stack needs Linux or macOS. On Windows, run it under WSL 2.")
    prefix = prefix or program.prefix
    if not is_installed(program, prefix):
        with exclusively(prefix, f"installing {program.executable}"):
            if not is_installed(program, prefix):
                # Conda packages record their prefix, so they cannot be installed elsewhere and
                # renamed. Instead `.complete` is written last, and a prefix without it is deleted.
                shutil.rmtree(prefix, ignore_errors=True)
                asyncio.run(_download(program, prefix))
                (prefix / ".complete").touch()
    return prefix / "bin" / program.executable


async def _download(program: Executable, prefix: Path) -> None:
    try:
        import rattler
        from rattler import exceptions
    except ModuleNotFoundError as error:
        action = f"install {program.executable}"
        raise missing_package("py-rattler", action, program.advice) from error

    try:
        platform = rattler.Subdir.current()
    except RuntimeError as error:
        raise _no_build(program, "this platform") from error
    downloads = prefix / ".downloads"
    report(f"Looking up {program.executable} on conda-forge ...")
    try:
        records = await rattler.solve(
            [CHANNEL],
            [program.spec],
            gateway=rattler.Gateway(cache_dir=downloads / "index"),
            platforms=[platform, "noarch"],
            virtual_packages=rattler.VirtualPackage.detect(),
        )
        megabytes = sum(record.size or 0 for record in records) / 1e6
        report(f"Installing {program.executable} ({megabytes:.0f} MB) into {prefix} ...")
        await rattler.install(records, prefix, cache_dir=downloads / "packages")
    except exceptions.SolverError as error:
        raise _no_build(program, str(platform)) from error
    except (exceptions.GatewayError, exceptions.InstallerError, exceptions.IoError) as error:
        raise StackError(
            f"Could not install {program.executable} from conda-forge: {error}\n"
            f"Check the network and the free disk space, or do without it. {program.advice}"
        ) from error
    shutil.rmtree(downloads, ignore_errors=True)


def _no_build(program: Executable, platform: str) -> StackError:
    return StackError(f"conda-forge has no {program.spec} for {platform}. {program.advice}")


@dataclass(frozen=True)
class RabbitInstall:
    """Holds the paths that are needed to boot RabbitMQ without its start scripts.

    Debian's script switches to the rabbitmq user or refuses to run, and the upstream ones read
    /etc/rabbitmq and break on a path with a space. All they do in the end is run `erl`.
    """

    erl: Path
    epmd: Path
    plugins: Path


def find_rabbitmq() -> RabbitInstall:
    """Finds RabbitMQ as `find` does, but passes over one on PATH that lacks plugins or Erlang."""
    if chosen := _from_variable(RABBITMQ):
        if found := _install_of(chosen):
            return found
        raise StackError(f"Found no RabbitMQ plugins, or no erl and epmd, for {chosen}.")
    on_path = _on_path(RABBITMQ.executable)
    found = (on_path and _install_of(on_path)) or _install_of(install(RABBITMQ))
    if not found:
        raise StackError(f"The RabbitMQ in {RABBITMQ.prefix} is damaged. Delete it and try again.")
    return found


def _install_of(script: Path) -> RabbitInstall | None:
    """Returns the installation that a `rabbitmq-server` script belongs to, if it is complete."""
    # On Debian and Fedora, the script on PATH is only a wrapper around the one at this path.
    unwrapped = script.parent.parent / "lib/rabbitmq/bin" / script.name
    homes = (candidate.resolve().parent.parent for candidate in (script, unwrapped))
    plugins = next((h / "plugins" for h in homes if any(h.glob("plugins/rabbit_common-*"))), None)
    erl = shutil.which("erl", path=script.parent) or shutil.which("erl")
    if not plugins or not erl:
        return None
    epmd = shutil.which("epmd", path=Path(erl).resolve().parent) or shutil.which("epmd")
    return RabbitInstall(Path(erl).absolute(), Path(epmd).absolute(), plugins) if epmd else None
