"""Arrays and a JSON description in one safetensors file, under a format version and a checksum."""

import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import safetensors
import safetensors.torch
import torch
from torch import Tensor

from ..errors import InputError
from .files import PathLike, replacing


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


def storable(tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """As safetensors takes them: on the host, contiguous, and sharing no memory."""
    return {
        name: tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        for name, tensor in tensors.items()
    }


def read_archive(path: PathLike, kind: str, version: int) -> tuple[int, Any, dict[str, Tensor]]:
    """The file's own version, which is at most `version`; its description; and its tensors."""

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


def checksum(text: str, tensors: Mapping[str, Tensor]) -> str:
    digest = hashlib.sha256(text.encode())
    for name, tensor in sorted(tensors.items()):
        digest.update(f"{name} {tensor.dtype} {list(tensor.shape)}".encode())
        for piece in torch.atleast_1d(tensor).split(2**16) if tensor.numel() else ():
            digest.update(piece.contiguous().reshape(-1).view(torch.uint8).cpu().numpy().data)
    return digest.hexdigest()


def section(prefix: str, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
    return {k.removeprefix(prefix): v for k, v in tensors.items() if k.startswith(prefix)}
