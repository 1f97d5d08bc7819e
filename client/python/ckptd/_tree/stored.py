"""An open checkpoint: its tree as Python objects, and reads of its tensors.

The tree is a copy, but a tensor's `handle` is valid only until the checkpoint is closed."""

import contextlib
import ctypes
import decimal
import struct
from collections.abc import Iterator, Sequence
from typing import Any

from .._arrays.base import Layout, Memory, Packer
from .._native.client import Client, timeout_field
from .._native.library import (
    BIGINT,
    BOOL,
    BYTES,
    CODE,
    COMPLEX,
    DICT,
    FLOAT,
    INT,
    LIST,
    NODE_INFO_STRUCT,
    SET,
    STRING,
    TENSOR,
    GetOptions,
    OpenOptions,
    c_array,
    c_text,
    call,
    library,
    take_text,
)
from ..info import parse_checkpoint
from .keys import KeyPath

# The readers of files give Orbax's Python scalars, and long texts, as tensors of these types.
_HELD_IN_TENSORS = {
    f"builtins.{cls.__name__}": kind
    for cls, kind in zip(
        (bool, int, float, complex, str, bytes),
        (BOOL, INT, FLOAT, COMPLEX, STRING, BYTES),
        strict=True,
    )
}
_STRUCT_CODES = {
    "bool": "?",
    "int32": "i",
    "int64": "q",
    "float32": "f",
    "float64": "d",
    "complex64": "2f",
    "complex128": "2d",
}


class Stored:
    """A node of a checkpoint's tree. Defaults are class attributes, so that each of a large tree's
    nodes sets only the attributes that it needs."""

    type: str | None = None
    name: Any = None  # its key as a hashable value, or its index
    key: "Stored | None" = None  # its key as a node, if the key has a class or children
    notes: dict[str, Any] = {}
    children: Sequence["Stored"] = ()
    partial = False  # a selection left children out
    value: Any = None
    handle = 0
    dtype = ""
    element_size = 0
    shape: tuple[int, ...] = ()
    tie = 0

    def __init__(self, kind: int) -> None:
        self.kind = kind

    def altered(self, **changes: Any) -> "Stored":
        other = Stored(self.kind)
        vars(other).update(vars(self), **changes)
        return other

    def child(self, name: object) -> "Stored | None":
        return next((child for child in self.children if child.name == name), None)

    def leaves(self, path: KeyPath = ()) -> Iterator[tuple[KeyPath, "Stored"]]:
        if not self.children:
            yield path, self
        for child in self.children:
            yield from child.leaves((*path, child.name))

    def as_name(self) -> Any:
        if self.kind < LIST:
            return self.value
        return (frozenset if self.kind == SET else tuple)(c.as_name() for c in self.children)

    def as_data(self) -> Any:
        """The node as plain lists, dicts and scalars. Classes and tensors' elements are left
        out."""
        if self.kind < LIST:
            return self.value
        if self.kind < DICT:
            return [child.as_data() for child in self.children]
        return {child.name: child.as_data() for child in self.children}


class Opened:
    """An open checkpoint, as a context manager. Retention cannot delete it while it is open."""

    def __init__(
        self, client: Client, run: bytes, which: str, timeout: float | None, options: OpenOptions
    ) -> None:
        options.timeout_ms = timeout_field(timeout)
        name = c_text(which, "a checkpoint's name")
        self._open(client, library().open, run, name, ctypes.byref(options))
        self.info = parse_checkpoint(self._lib.checkpoint_info(self._handle).contents.json)

    def _open(self, client: Client, function: Any, *arguments: object) -> None:
        self._lib = library()
        self._handle = ctypes.c_void_p()
        with contextlib.ExitStack() as stack:
            handle = stack.enter_context(client)
            stack.callback(self._lib.close, self._handle)
            try:
                call(function, handle, *arguments, ctypes.byref(self._handle))
            finally:
                client.tell()
            self._cleanup = stack.pop_all()
        self._described = ctypes.create_string_buffer(NODE_INFO_STRUCT.size)
        ctypes.c_size_t.from_buffer(self._described).value = NODE_INFO_STRUCT.size
        self._names: dict[int, str] = {}

    def __enter__(self) -> "Opened":
        return self

    def __exit__(self, *exception: object) -> None:
        self._cleanup.close()
        self._handle.value = None

    def root(self) -> Stored:
        """The checkpoint's whole tree. The elements of arrays are left for `read`."""
        handle = ctypes.c_void_p()
        call(self._lib.find, self._handle, None, ctypes.byref(handle))
        return self._node(handle.value or 0)[0]

    def read(self, reads: Sequence[tuple[Stored, Memory]], check_only: bool = False) -> None:
        if reads:
            packer = Packer()
            nodes = c_array(ctypes.c_void_p, [node.handle for node, _ in reads])
            arrays = b"".join([packer.pack(memory) for _, memory in reads])
            function = self._lib.check_many if check_only else self._lib.read_many
            call(function, self._handle, nodes, arrays, len(reads))

    def write_files(self, folder: bytes, options: GetOptions) -> None:
        call(self._lib.get, self._handle, folder, ctypes.byref(options))

    def _name(self, address: int) -> str:
        if address not in self._names:
            self._names[address] = ctypes.string_at(address).decode(errors="replace")
        return self._names[address]

    def _node(self, handle: int) -> tuple[Stored, int, int]:
        """The node, and the handles of its key and of its next sibling."""
        self._lib.describe(self._handle, handle, self._described)
        (
            _, kind, type_name, key, sibling, notes, first, _, integer, real, imaginary,
            text, text_size, dtype, element_size, dims, shape, tie, _,
        ) = NODE_INFO_STRUCT.unpack(self._described)  # fmt: skip
        node = Stored(kind)
        if kind == TENSOR:
            node.handle, node.tie = handle, tie
            node.dtype, node.element_size = self._name(dtype), element_size
            if dims:
                node.shape = tuple((ctypes.c_int64 * dims).from_address(shape)[:])
        elif kind in (STRING, BYTES, BIGINT):
            node.value = _text_value(kind, ctypes.string_at(text, text_size) if text_size else b"")
        elif kind in (BOOL, INT):
            node.value = bool(integer) if kind == BOOL else integer
        elif kind in (FLOAT, COMPLEX):
            node.value = real if kind == FLOAT else complex(real, imaginary)
        elif LIST <= kind < CODE:  # the children of a pickled callable are not state
            node.children = self._children(first)
        if type_name:
            node.type = self._name(type_name)
            if kind == TENSOR and node.type in _HELD_IN_TENSORS:
                node = self._scalar_in(node)
        if notes:
            node.notes = self._node(notes)[0].as_data()
            _type_safetensors(node)
        return node, key, sibling

    def bytes_of(self, tensor: Stored) -> bytearray:
        layout = Layout(tensor.dtype, tensor.element_size, tensor.shape)
        data = bytearray(layout.size_bytes)
        if data:
            address = ctypes.addressof(ctypes.c_char.from_buffer(data))
            self.read([(tensor, (layout, address, None, data))])
        return data

    def _scalar_in(self, tensor: Stored) -> Stored:
        kind = _HELD_IN_TENSORS[tensor.type or ""]
        if kind in (STRING, BYTES):
            return Stored(kind).altered(value=_text_value(kind, bytes(self.bytes_of(tensor))))
        if tensor.shape or tensor.dtype not in _STRUCT_CODES:
            return tensor
        parts = struct.unpack(_STRUCT_CODES[tensor.dtype], self.bytes_of(tensor))
        return Stored(kind).altered(value=complex(*parts) if kind == COMPLEX else parts[0])

    def _children(self, handle: int) -> list[Stored]:
        children: list[Stored] = []
        while handle:
            child, key_handle, handle = self._node(handle)
            if key_handle:
                key = self._node(key_handle)[0]
                child.name = key.as_name()
                if key.kind >= LIST or key.type:
                    child.key = key
            else:
                child.name = len(children)
            children.append(child)
        return children


class OpenedSource(Opened):
    """A stored checkpoint or a path, whose nodes are found one key at a time."""

    def __init__(self, client: Client, src: bytes) -> None:
        self._open(client, library().open_source, src)
        text = self._lib.checkpoint_info(self._handle).contents.json
        self.stored_info = parse_checkpoint(text) if text else None

    def keys_json(self) -> str:
        text = ctypes.c_void_p()
        call(self._lib.keys, self._handle, ctypes.byref(text))
        return take_text(text)

    def lookup(self, key: str) -> Stored:
        found, tree = ctypes.c_void_p(), ctypes.c_void_p()
        outputs = ctypes.byref(found), ctypes.byref(tree)
        call(self._lib.lookup, self._handle, c_text(key, "a key"), *outputs)
        node = self._node(found.value or 0)[0]
        self._lib.describe(self._handle, tree, self._described)
        if notes := NODE_INFO_STRUCT.unpack(self._described)[5]:
            file = Stored(DICT).altered(notes=self._node(notes)[0].as_data(), children=[node])
            _type_safetensors(file)
        return node


def _type_safetensors(node: Stored) -> None:
    """Marks a safetensors file's tensors as torch's, if the file's metadata says so."""
    metadata = node.notes.get("__metadata__")
    if isinstance(metadata, dict) and metadata.get("format") == "pt":
        for child in node.children:
            if child.kind == TENSOR and not child.type:
                child.type = "torch.Tensor"


def _text_value(kind: int, data: bytes) -> Any:
    if kind == BYTES:
        return data
    if kind == BIGINT:
        return int(decimal.Decimal(data.decode()))
    try:
        return data.decode("utf-8", "surrogatepass")
    except UnicodeDecodeError:
        return data.decode("utf-8", "surrogateescape")
