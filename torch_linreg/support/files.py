"""Write files whole or not at all, and store models and checkpoints as archives.

An archive is one safetensors file with arrays and a JSON description, under a format version and a
checksum.
"""

import hashlib
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeAlias

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError

PathLike: TypeAlias = str | os.PathLike[str]

OUTPUTS = (".safetensors", ".html", "")  # the suffixes of models, checkpoints and pages
PAUSES = (0.01, 0.02, 0.05, 0.1, 0.2, 0.4, 0.8, 1.5)  # seconds between tries at a file in use


class FileInUseError(InputError):
    """A file was written, but could not be put in its place."""


@contextmanager
def replacing(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a stream whose contents replace `path` once they are all on disk."""
    require_writable(path)
    target = Path(path).expanduser().resolve()
    draft = target.with_name(f".{target.name[:100]}.{secrets.token_hex(4)}.tmp")
    try:
        with draft.open("xb") as stream:
            if target.exists():
                draft.chmod(target.stat().st_mode)
            yield stream
            stream.flush()
            os.fsync(stream.fileno())
        try:
            with_retries(lambda: draft.replace(target))
        except PermissionError as error:
            raise FileInUseError(
                f"Cannot replace {path}: {error.strerror}. Any earlier file there is unchanged. "
                "Close whatever has it open, or choose another path."
            ) from None
    except OSError as error:
        raise InputError(
            f"Cannot write {path}: {error.strerror}. Any earlier file there is unchanged. "
            "Free some space or choose another path."
        ) from None
    finally:
        with suppress(OSError):  # which would hide the reason that the draft is still there
            draft.unlink()


def with_retries(change: Callable[[], object]) -> None:
    """Retry a rename or deletion, which Windows refuses while a file is open, as in a scanner."""
    for pause in PAUSES:
        with suppress(PermissionError):
            change()
            return
        time.sleep(pause)
    change()


def require_writable(path: PathLike, inputs: Iterable[PathLike] = ()) -> None:
    """Refuse, before any work is done, a path that cannot be written or is one of the inputs."""
    target = Path(path).expanduser()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        cause = "it is not a regular file" if target.exists() else "its folder does not exist"
        raise InputError(f"Cannot write {path}: {cause}. Choose another path.")
    for source in inputs:
        source = Path("/dev/stdin" if source == "-" else source).expanduser()
        # In a folder of tables, any file but a model, checkpoint or page may be one of them.
        if source.is_dir() and target.suffix not in OUTPUTS and target.parent.samefile(source):
            raise InputError(f"{path} would be among the input's files. Choose another folder.")
        inside = source.iterdir() if source.is_dir() else ()
        tables = [source, *(file for file in inside if file.suffix not in OUTPUTS)]
        if target.exists() and any(table.exists() and target.samefile(table) for table in tables):
            raise InputError(f"{path} is an input, and would be overwritten. Choose another path.")


def require_distinct_outputs(paths: Iterable[PathLike | None], inputs: Sequence[PathLike]) -> None:
    given = [path for path in paths if path is not None]
    for path in given:
        require_writable(path, inputs)
    if len({Path(path).expanduser().resolve() for path in given}) < len(given):
        raise InputError("Two outputs have the same path. Give each its own.")


# Archives


def write_archive(
    path: PathLike, kind: str, version: int, description: Any, tensors: Mapping[str, Tensor]
) -> None:
    copies = storable(tensors)
    text = json.dumps(description, allow_nan=False)
    metadata = {
        "format": f"torch_linreg {kind}",
        "format_version": str(version),
        "description": text,
        "sha256": checksum(text, copies),
    }
    with replacing(path) as stream:
        stream.write(safetensors.torch.save(copies, metadata))


def read_archive(path: PathLike, kind: str, version: int) -> tuple[int, Any, dict[str, Tensor]]:
    """Return the file's version, which is at most `version`, its description and its tensors."""

    def damaged(cause: object) -> InputError:
        return InputError(
            f"{path} is damaged or is not a torch_linreg {kind} ({cause}). Check the path, copy "
            "the file again, or make a new one."
        )

    if not Path(path).expanduser().is_file():
        raise InputError(f"Cannot read the {kind} {path}: there is no such file. Check the path.")
    try:
        with safetensors.safe_open(Path(path).expanduser(), "pt") as file:
            metadata = file.metadata() or {}
            tensors = {name: file.get_tensor(name).clone() for name in file.keys()}  # noqa: SIM118
    except (safetensors.SafetensorError, OSError) as error:
        raise damaged(error) from None
    found = metadata.get("format_version", "")
    if metadata.get("format") != f"torch_linreg {kind}" or not found.isdecimal():
        raise damaged("it does not say that it is one")
    if int(found) > version:
        raise InputError(
            f"{path} has format version {found}, newer than the {version} that this release "
            "reads. Upgrade torch-linreg."
        )
    if metadata.get("sha256") != checksum(metadata.get("description", ""), tensors):
        raise damaged("its checksum does not match")
    return int(found), json.loads(metadata["description"]), tensors


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Copy tensors as safetensors takes them: on the host, contiguous, and sharing no memory."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        if not tensor.numel():
            continue
        for piece in torch.atleast_1d(tensor).split(2**16):
            digest.update(piece.contiguous().reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the tensors whose names have this prefix, without it."""
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}


@contextmanager
def spilling() -> Iterator[None]:
    """Turn a failure to write a temporary file into advice."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot spill the rows to {tempfile.gettempdir()}: {error.strerror}. Set TMPDIR to a "
            "folder with room for them."
        ) from None
