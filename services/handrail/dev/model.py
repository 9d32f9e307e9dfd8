"""Serves a small real model on the CPU with a private Ollama, and caches it after its first use."""

import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import httpx

from handrail.dev.processes import LOOPBACK, Process, StackError, free_port
from handrail.dev.programs import (
    Executable,
    cache_directory,
    exclusively,
    install,
    is_installed,
    missing_package,
    report,
)

NAME = "smollm2-1.7b-instruct"
_REPOSITORY = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer_config.json",
]
_QUANTISATION = "q4_K_M"
# This covers the download, Ollama's copy of it, an F16 conversion and the quantised result.
_PEAK_DISK_BYTES = 12e9

_ADVICE = "Serve a model yourself and pass --model URL, or use --model scripted."
# These programs are pinned and never taken from PATH, because different versions of Ollama import a
# model differently.
_OLLAMA = Executable("ollama", "ollama 0.24.* cpu*", _ADVICE)
_QUANTIZE = Executable("llama-quantize", "llama.cpp 9222.* cpu*", _ADVICE)


@dataclass(frozen=True)
class ServedModel:
    url: str
    """The base URL of the model's OpenAI-compatible API, ending in /v1."""
    name: str


def is_fetched() -> bool:
    """Returns True if `local_model` can start without downloading anything."""
    return _model_directory().is_dir() and is_installed(_OLLAMA)


@contextmanager
def local_model(log_directory: Path) -> Iterator[ServedModel]:
    """Serves the model on a free loopback port, fetching it first if need be."""
    log_directory = log_directory.absolute()
    install(_OLLAMA)
    with exclusively(_model_directory(), "fetching the model"):
        if not _model_directory().is_dir():
            _fetch(log_directory)
    with _Ollama(_model_directory(), log_directory).serving() as ollama:
        # Loading the weights now keeps the loading time out of the first task's timeout.
        ollama.post("/api/generate", model=NAME)
        yield ServedModel(f"{ollama.url}/v1", NAME)


def _model_directory() -> Path:
    return cache_directory() / "models" / f"{NAME}-{_QUANTISATION}"


class _Ollama:
    """Runs a private Ollama that uses `store` as its home and as its model directory."""

    def __init__(self, store: Path, log_directory: Path) -> None:
        self.url = f"http://{LOOPBACK}:{free_port()}"
        self._program = install(_OLLAMA)
        self._log_directory = log_directory
        self._store = store
        self._env = {
            "PATH": os.environ.get("PATH", os.defpath),
            "HOME": str(store),
            "OLLAMA_MODELS": str(store),
            "OLLAMA_HOST": self.url,
            "OLLAMA_NO_CLOUD": "1",
            "OLLAMA_KEEP_ALIVE": "-1",
            # This is the model's full context. Ollama defaults to half, and truncates silently.
            "OLLAMA_CONTEXT_LENGTH": "8192",
        }

    @contextmanager
    def serving(self) -> Iterator["_Ollama"]:
        self._store.mkdir(parents=True, exist_ok=True)
        with self._run("serve") as server:
            server.wait_until(self._is_ready, "accept connections")
            yield self

    def create(self, source: Path, *options: str) -> None:
        """Imports the model from `source`, which is a GGUF file or a directory of weights."""
        modelfile = source.parent / "Modelfile"
        modelfile.write_text(f"FROM ./{source.name}\n")
        self._run("create", NAME, "-f", str(modelfile), *options).finish()

    def weights(self) -> Path:
        """Returns the path of the imported model's GGUF file."""
        modelfile = self.post("/api/show", model=NAME).json()["modelfile"]
        return Path(re.findall(r"^FROM (.+)$", modelfile, re.MULTILINE)[0])

    def post(self, path: str, **body: str) -> httpx.Response:
        try:
            reply = httpx.post(self.url + path, json=body, timeout=300, trust_env=False)
        except httpx.TransportError as error:
            raise StackError(f"Ollama did not answer ({error}). {_ADVICE}") from error
        if reply.is_error:
            raise StackError(f"Ollama could not load the model: {reply.text}\n{_ADVICE}")
        return reply

    def _run(self, action: str, *arguments: str) -> Process:
        log = self._log_directory / f"ollama-{action}.log"
        command = [str(self._program), action, *arguments]
        return Process(command, log=log, env=self._env, inherit_env=False)

    def _is_ready(self) -> bool:
        try:
            return httpx.get(self.url, trust_env=False).is_success
        except httpx.TransportError:
            return False


def _fetch(log_directory: Path) -> None:
    """Downloads and converts the model.

    The model's directory is built elsewhere and then renamed, so it is complete if it exists.
    """
    partial = Path(f"{_model_directory()}.partial")
    # After an interruption the download is reused, and the conversion starts again.
    download, scratch = partial / "download", partial / "scratch"
    shutil.rmtree(scratch, ignore_errors=True)
    _require_space(partial)
    try:
        quantize = install(_QUANTIZE, scratch / "llama.cpp")
        _download(download)

        report("Converting the model to 4 bits. This takes a few minutes, once ...")
        with _Ollama(scratch / "imported", log_directory).serving() as ollama:
            ollama.create(download, "--quantize", _QUANTISATION)
            imported = ollama.weights()

        # Ollama's import records the wrong pre-tokenizer, which makes the model garble tool
        # arguments. So the file is copied with that setting corrected, and imported again.
        report("Correcting the model's tokenizer ...")
        corrected = scratch / "model.gguf"
        override = ("--override-kv", "tokenizer.ggml.pre=str:smollm")
        log = log_directory / "llama-quantize.log"
        Process([quantize, *override, imported, corrected, "COPY"], log=log).finish()
        shutil.rmtree(scratch / "imported")

        with _Ollama(scratch / "store", log_directory).serving() as ollama:
            ollama.create(corrected)
        (scratch / "store").rename(_model_directory())
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    shutil.rmtree(partial)
    report(f"The model is cached in {_model_directory()}.")


def _require_space(partial: Path) -> None:
    downloaded = sum(file.stat().st_size for file in partial.rglob("*"))
    free = shutil.disk_usage(partial.parent).free + downloaded
    if free < _PEAK_DISK_BYTES:
        raise StackError(
            f"Converting the model needs {_PEAK_DISK_BYTES / 1e9:.0f} GB for a few minutes "
            f"(1 GB stays), and {partial.parent} has {free / 1e9:.1f} GB. "
            "Set HANDRAIL_CACHE to a larger disk."
        )


def _download(directory: Path) -> None:
    try:
        from huggingface_hub import hf_hub_download
    except ModuleNotFoundError as error:
        raise missing_package("huggingface-hub", "download the model", _ADVICE) from error

    report(f"Downloading {_REPOSITORY} (3.4 GB) ...")
    try:
        # Files are fetched one by one, because the threads of `snapshot_download` delay Ctrl-C.
        for file in _FILES:
            hf_hub_download(_REPOSITORY, file, local_dir=directory)
    except Exception as error:  # Hub, network and disk errors have no narrower base class.
        raise StackError(f"Could not download {_REPOSITORY}: {error}\n{_ADVICE}") from error
