"""A checkpoint on disk. docs/checkpoints.md describes the format."""

import hashlib
import os
import shutil
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel

from evtrain.values import Float

FORMAT_VERSION = 1
MANIFEST = "manifest.json"


class FileEntry(BaseModel):
    bytes: int
    sha256: str


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    epoch: int
    iter: int
    step: int
    metrics: dict[str, Float]
    files: dict[str, FileEntry] = {}


def folder_for(directory: Path, step: int) -> Path:
    return directory / f"step-{step:08d}"


def existing(directory: Path) -> list[Path]:
    return sorted(directory.glob("step-*"))


def write(destination: Path, manifest: Manifest, contents: dict[str, Any], replace: bool) -> None:
    """Write a folder of `contents`. At every moment, each `step-*` folder is whole."""
    directory = destination.parent
    directory.mkdir(parents=True, exist_ok=True)
    staging = directory / f".{destination.name}.{os.getpid()}.partial"
    staging.mkdir()
    try:
        files = {name: _save(content, staging / name) for name, content in contents.items()}
        with (staging / MANIFEST).open("w", encoding="utf-8") as file:
            file.write(manifest.model_copy(update={"files": files}).model_dump_json(indent=2))
            file.flush()
            os.fsync(file.fileno())
        _sync_folder(staging)
        if replace:  # a rename cannot replace a folder, so the new one stands beside it first
            successor = staging.rename(destination.with_suffix(".new"))
            _sync_folder(directory)
            remove(destination)
            successor.rename(destination)
        else:
            staging.rename(destination)
        _sync_folder(directory)
    finally:
        shutil.rmtree(staging, ignore_errors=True)


def remove(folder: Path) -> None:
    if folder.exists():  # the user may have moved it away
        shutil.rmtree(folder.rename(folder.with_name(f".{folder.name}.{os.getpid()}.old")))


def _save(content: Any, path: Path) -> FileEntry:
    with path.open("w+b") as file:
        try:
            torch.save(content, file)
        except RuntimeError as error:
            # On a failed write torch raises again as it closes the archive, hiding the cause.
            raise (error.__context__ or error) from None
        file.flush()
        os.fsync(file.fileno())
        size = file.tell()
        file.seek(0)
        return FileEntry(bytes=size, sha256=hashlib.file_digest(file, "sha256").hexdigest())


def _sync_folder(folder: Path) -> None:
    if os.name == "posix":  # Windows cannot open a folder
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
