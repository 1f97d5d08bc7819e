"""A state as the folder that torch.distributed.checkpoint would have written from one rank."""

import io
import pickle
from typing import Any

import torch
from torch.distributed.checkpoint import metadata
from torch.distributed.checkpoint._nested_dict import flatten_state_dict
from torch.distributed.checkpoint.filesystem import _StorageInfo

from ..files import File, Files, Recipe


def add_dcp(files: Files, folder: str, name: str, key: str, state: Any) -> None:
    """Adds the files of `dcp.save({key: state})`. `folder` ends with a slash, and `name` is that of
    its one data file, which is a torch.save archive for each value, end to end."""
    recipe = Recipe(folder + name)
    recipe.survey(state, folder + name, whole=True)
    values, paths = flatten_state_dict({key: state})
    entries: dict[str, Any] = {}
    places = {}
    for path, value in values.items():
        start, index = recipe.size_bytes, metadata.MetadataIndex(path)
        if torch.is_tensor(value):
            recipe.add_archive(value)
            origin = torch.Size([0] * value.dim())
            chunk = metadata.ChunkStorageMetadata(origin, value.shape)
            properties = metadata.TensorProperties(value.dtype)
            entries[path] = metadata.TensorStorageMetadata(properties, value.shape, [chunk])
            index = metadata.MetadataIndex(path, origin)
        else:
            torch.serialization.save(value, buffer := io.BytesIO())
            recipe.add_text(buffer.getvalue())
            entries[path] = metadata.BytesStorageMetadata()
        places[index] = _StorageInfo(name, start, recipe.size_bytes - start)
    files[folder + name] = File(state, recipe.finish())
    files.add_bytes(f"{folder}.metadata", pickle.dumps(metadata.Metadata(entries, paths, places)))
