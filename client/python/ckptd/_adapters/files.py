"""A framework's checkpoint files, as a tree that points at the live tensors.

`Run.save` takes the tree with one memory copy, and `ckpt get` later writes the files. For that each
file has a recipe: its bytes without its tensors, and where those go. client/files/saved_folder.h
defines the tree. The file formats are known only here."""

import collections
import functools
import io
import json
import pickle
import struct
import zlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from .._arrays.torch_shards import is_sharded
from .._tree.classes import SCALARS
from .._tree.flatten import Flattened
from .._tree.keys import Patterns
from ..errors import Unsupported

RECIPES = "__files__"
RECIPE = "__file__"

_INLINE_BYTES = 4096  # longer bytes become a tensor, which is compressed and deduplicated
_SAFETENSORS_DTYPES = {
    **{f"float{bits}": f"F{bits}" for bits in (16, 32, 64)},
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
    **{"bool": "BOOL", "bfloat16": "BF16", "float8_e4m3fn": "F8_E4M3", "float8_e5m2": "F8_E5M2"},
}
_ZIP_VERSION, _ZIP_FLAGS, _ZIP64 = 45, 0x0808, 0xFFFFFFFF  # flags: UTF-8, and CRCs follow the data
_ZIP_ALIGNMENT = 64  # torch.load(mmap=True) uses the tensors where they lie


class File(NamedTuple):
    content: Any
    recipe: dict[str, Any] | None = None  # None: the content is the file's bytes


class Files(dict[str, File]):
    """By path below the folder. The tensors must not change until the tree has been saved."""

    @property
    def tree(self) -> dict[str, Any]:
        recipes = {name: file.recipe for name, file in self.items() if file.recipe}
        return {name: file.content for name, file in self.items()} | {RECIPES: recipes}

    def add_bytes(self, name: str, data: bytes | bytearray) -> None:
        self[name] = File(_plain(data))

    def add_file(self, name: str, path: Path) -> None:
        """A large file is mapped, and must stay as it is until the tree has been saved."""
        size = path.stat().st_size
        if size <= _INLINE_BYTES:
            return self.add_bytes(name, path.read_bytes())
        self[name] = File(torch.from_file(str(path), size=size, dtype=torch.uint8))

    def add_torch(self, name: str, value: Any, whole: bool = False) -> None:
        """Adds what `torch.save(value)` writes. A sharded tensor comes out whole. In the tree, an
        object that a state cannot hold shows as the name of its class, unless `whole` is set."""
        recipe = Recipe(name)
        shown = recipe.survey(value, name, whole)
        if whole or recipe.has_weights:
            recipe.add_archive(value)
            self[name] = File(shown, recipe.finish())
        else:  # a generator's state, say, whose many numbers are quicker to save as bytes
            torch.serialization.save(value, buffer := io.BytesIO())
            self.add_bytes(name, buffer.getvalue())

    def add_safetensors(
        self, name: str, tensors: Mapping[str, Any], metadata: Mapping[str, str] | None = None
    ) -> None:
        """The tensors must pass `fits_safetensors`."""
        header: dict[str, Any] = {"__metadata__": metadata} if metadata else {}
        # The format allows no padding, so the widest elements go first to keep all aligned.
        keys, end = sorted(tensors, key=lambda key: -tensors[key].dtype.itemsize), 0
        for key in keys:
            start, end = end, end + _size_bytes(tensors[key])
            header[key] = {
                "dtype": _SAFETENSORS_DTYPES[_dtype_name(tensors[key])],
                "shape": list(tensors[key].shape),
                "data_offsets": [start, end],
            }
        text = json.dumps(header, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        recipe = Recipe(name)
        recipe.add_text(struct.pack("<Q", len(text)) + text)
        for key in keys:
            recipe.add_tensor(f"{name}.{key}", tensors[key])
        self[name] = File(dict(tensors), recipe.finish())


def as_torch_file(name: str, state: dict[Any, Any]) -> dict[Any, Any]:
    """`state` with one more key, by which `ckpt get` writes all of it as torch.save would."""
    recipe = Recipe(name, RECIPE)
    recipe.survey(state, "", whole=True)
    recipe.add_archive(state)
    return {**state, RECIPE: {name: recipe.finish()}}


def fits_safetensors(tensors: Mapping[str, Any]) -> bool:
    return all(
        _is_dense(each) and _dtype_name(each) in _SAFETENSORS_DTYPES for each in tensors.values()
    )


def _is_dense(value: Any) -> bool:
    """Whether the value is a tensor that a state holds as one array of elements."""
    if type(value) in (Tensor, torch.nn.Parameter):
        unusual = value.is_quantized or value.is_nested or value.is_meta
        return value.layout is torch.strided and not unusual
    return is_sharded(type(value))


def _dtype_name(tensor: Any) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def _size_bytes(tensor: Any) -> int:
    return int(torch.Size(tensor.shape).numel() * tensor.dtype.itemsize)


def _plain(data: bytes | bytearray) -> Any:
    if len(data) <= _INLINE_BYTES:
        return bytes(data)
    writable = data if isinstance(data, bytearray) else bytearray(data)
    return torch.frombuffer(writable, dtype=torch.uint8)


def _can_be_saved(value: Any) -> bool:
    try:
        with Flattened(Patterns(None)) as flattened:
            flattened.set_root(value)
    except Unsupported:
        return False
    return True


class Recipe:
    """Builds one file from start to end."""

    def __init__(self, name: str, root_key: str = RECIPES) -> None:
        self.size_bytes = 0
        self.has_weights = False  # `survey` has met a floating-point tensor
        self._text = bytearray()
        self._holes: list[list[Any]] = []
        self._tensors: dict[str, Any] = {}  # that the tree has, by key
        self._keys: dict[int, str] = {}  # the same, by id
        self._apart: list[Tensor] = []  # storages of the tensors that the tree lacks
        self._apart_key = f"{root_key}.{name}.storages"

    def finish(self) -> dict[str, Any]:
        holes = json.dumps(self._holes, separators=(",", ":"))
        return {"text": _plain(self._text), "holes": holes, "storages": self._apart}

    def survey(self, value: Any, key: str, whole: bool) -> Any:
        """Notes the key of each tensor in `value`, and gives what the tree is to have for it."""
        if type(value) in SCALARS:
            return value
        if _is_dense(value):
            if self._tensors.setdefault(key, value) is value:
                self._keys.setdefault(id(value), key)
            self.has_weights |= value.dtype.is_floating_point
            return value
        prefix = f"{key}." if key else ""
        if type(value) in (list, tuple):
            items = [self.survey(each, f"{prefix}{i}", whole) for i, each in enumerate(value)]
            return value if whole else type(value)(items)
        if isinstance(value, dict) and all(type(name) in (str, int) for name in value):
            members = {k: self.survey(each, f"{prefix}{k}", whole) for k, each in value.items()}
            if whole or all(members[name] is each for name, each in value.items()):
                return value
            return members
        if whole or (not isinstance(value, Tensor) and _can_be_saved(value)):
            return value
        return f"{type(value).__module__}.{type(value).__qualname__}"

    def add_text(self, data: bytes) -> None:
        self._text += data
        self.size_bytes += len(data)

    def add_tensor(self, key: str, tensor: Any) -> int:
        """Gives the index of the hole."""
        size = _size_bytes(tensor)
        self._holes.append([len(self._text), key, _dtype_name(tensor), size])
        self.size_bytes += size
        return len(self._holes) - 1

    def add_archive(self, value: Any) -> None:
        """Adds the zip archive that torch.save makes. `survey` must have seen the value."""
        pickled = io.BytesIO()
        pickler = _Pickler(pickled, self)
        pickler.dump(value)
        records: dict[str, Any] = {"data.pkl": pickled.getvalue(), "byteorder": b"little"}
        records |= {f"data/{index}": key for index, key in enumerate(pickler.keys)}
        records["version"] = b"3\n"

        start, directory = self.size_bytes, []
        for name, data in records.items():
            path, offset = f"archive/{name}".encode(), self.size_bytes - start
            padding = -(offset + 30 + len(path) + 24) % _ZIP_ALIGNMENT
            extra = struct.pack("<HH16x2sH", 1, 16, b"FB", padding) + b"Z" * padding
            fields = _ZIP_VERSION, _ZIP_FLAGS, _ZIP64, _ZIP64, len(path), len(extra)
            self.add_text(struct.pack("<4sHH10xIIHH", b"PK\3\4", *fields) + path + extra)
            crc: bytes | int
            if isinstance(data, bytes):
                self.add_text(data)
                crc, size = struct.pack("<I", zlib.crc32(data)), len(data)
            else:
                crc = self.add_tensor(data, self._tensors[data])
                size = self._holes[crc][3]
            self._add_with_crc(b"PK\7\x08", crc, struct.pack("<QQ", size, size))
            directory.append((path, crc, size, offset))

        first = self.size_bytes - start
        head = struct.pack("<4sHHH6x", b"PK\1\2", _ZIP_VERSION, _ZIP_VERSION, _ZIP_FLAGS)
        for path, crc, size, offset in directory:
            tail = struct.pack("<IIHH10xI", _ZIP64, _ZIP64, len(path), 28, _ZIP64) + path
            self._add_with_crc(head, crc, tail + struct.pack("<HHQQQ", 1, 24, size, size, offset))
        end, count = self.size_bytes - start, len(directory)
        totals = count, count, end - first, first
        self.add_text(
            struct.pack("<4sQHH8x4Q", b"PK\6\6", 44, _ZIP_VERSION, _ZIP_VERSION, *totals)
            + struct.pack("<4s4xQI", b"PK\6\7", end, 1)
            + struct.pack("<4s4xHHII2x", b"PK\5\6", 0xFFFF, 0xFFFF, _ZIP64, _ZIP64)
        )

    def _add_with_crc(self, before: bytes, crc: bytes | int, after: bytes) -> None:
        """`crc` is the CRC itself, or the index of the hole whose CRC it is."""
        self.add_text(before)
        if isinstance(crc, bytes):
            self.add_text(crc)
        else:
            self._holes.append([len(self._text), crc])
            self.size_bytes += 4
        self.add_text(after)

    def key_of(self, tensor: Any) -> str | None:
        return self._keys.get(id(tensor))

    @functools.cached_property
    def _by_storage(self) -> dict[int, str]:
        """The keys of the tensors that are all of a storage. A model that is also pickled whole,
        as among Lightning's hyperparameters, then needs no second copy."""
        return {
            each.untyped_storage()._cdata: key
            for key, each in self._tensors.items()
            if not is_sharded(type(each))
            and each.is_contiguous()
            and not (each.is_conj() or each.is_neg())
            and each.nbytes == each.untyped_storage().nbytes()
        }

    def keep_apart(self, storage: Any) -> str:
        """Gives a key to the bytes of a storage, such as one that a tensor subclass wraps."""
        if key := self._by_storage.get(storage._cdata):
            return key
        data = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)
        key = f"{self._apart_key}.{len(self._apart)}"
        self._apart.append(data)
        self._tensors[key] = data
        return key


class _Record(NamedTuple):
    """Stands for a storage in the pickle: the fields of its persistent id."""

    kind: str
    storage_class: type
    name: str
    location: str
    length: int


class _Pickler(pickle.Pickler):
    """Writes the data.pkl of torch.save. Record N of the archive is the tensor of `keys[N]`."""

    def __init__(self, file: io.BytesIO, recipe: Recipe) -> None:
        super().__init__(file, protocol=2)
        self.keys: list[str] = []
        self._recipe = recipe
        self._records: dict[int, _Record] = {}  # of the storages that are kept apart

    def _record(self, key: str, dtype: torch.dtype, location: str, size_bytes: int) -> _Record:
        self.keys.append(key)
        name = str(len(self.keys) - 1)
        if cls := _storage_class(dtype):
            return _Record("storage", cls, name, location, size_bytes // dtype.itemsize)
        return _Record("storage", torch.UntypedStorage, name, location, size_bytes)

    def reducer_override(self, value: Any) -> Any:
        key = self._recipe.key_of(value)
        if key is None:
            return NotImplemented
        is_whole = not is_sharded(type(value))
        location = str(value.device) if is_whole else "cpu"
        record = self._record(key, value.dtype, location, _size_bytes(value))
        shape, strides, step = tuple(value.shape), list[int](), 1
        for size in reversed(shape):
            strides.insert(0, step)
            step *= max(size, 1)
        hooks: Any = collections.OrderedDict()
        arguments = record, 0, shape, tuple(strides), is_whole and value.requires_grad, hooks
        reduced: Any = torch._utils._rebuild_tensor_v2, arguments
        if record.storage_class is torch.UntypedStorage:
            reduced = torch._utils._rebuild_tensor_v3, (*arguments, value.dtype)
        if type(value) is torch.nn.Parameter:
            return torch._utils._rebuild_parameter, (_Call(reduced), value.requires_grad, hooks)
        return reduced

    def persistent_id(self, value: Any) -> Any:
        if type(value) is _Record:
            return tuple(value)
        if type(value) not in _STORAGES:
            return None
        is_typed = type(value) is torch.TypedStorage
        storage = value._untyped_storage if is_typed else value
        if storage._cdata not in self._records:
            key, location = self._recipe.keep_apart(storage), str(storage.device)
            dtype = value.dtype if is_typed else torch.uint8
            record = self._record(key, dtype, location, storage.nbytes())
            if not is_typed:
                record = record._replace(storage_class=torch.UntypedStorage)
            self._records[storage._cdata] = record
        return tuple(self._records[storage._cdata])


class _Call:
    """Is unpickled as the result of a call."""

    def __init__(self, reduced: Any) -> None:
        self._reduced = reduced

    def __reduce__(self) -> Any:
        return self._reduced


_STORAGES = (torch.TypedStorage, torch.UntypedStorage)


def _storage_class(dtype: torch.dtype) -> Any:
    """The newer dtypes have none."""
    name = torch.storage._dtype_to_storage_type_map().get(dtype)
    return name and getattr(torch, name)
