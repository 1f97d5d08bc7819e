"""The bindings declare libckpt's functions, structs and constants by hand. These tests compare the
declarations with ckpt.h, since a difference would otherwise corrupt memory in silence.

A declaration is (kind, name, value), with types spelled as in "uint32" or "ckpt_info *"."""

import ast
import ctypes
import re
import struct
from pathlib import Path

import compatibility
import pytest
from ckptd._native import library
from harness import ROOT
from julia_source import SOURCE, run_julia

SYNONYMS = {"int": "int32", "size": "uint64", "double": "float64"}
CODES = {  # of the struct module, and of ctypes
    "?": "bool", "i": "int32", "I": "uint32", "l": "int64", "q": "int64", "L": "uint64",
    "Q": "uint64", "N": "uint64", "d": "float64", "B": "uint8", "P": "void *", "z": "char *",
}  # fmt: skip


def snake_case(name):
    return re.sub(r"(?<!^)(?=[A-Z])", "_", name).lower()


def c_spelling(declaration):
    """The type in a declaration such as "const char *const *tags"."""
    if "(" in declaration:
        return "void *"  # a callback
    if array := re.search(r"\[\d+\]", declaration):
        return "char" + array[0]
    base = re.sub(r"\b(const|struct)\b", "", declaration).replace("*", " ").split()[0]
    base = "int" if base == "enum" else base.removesuffix("_t")
    return SYNONYMS.get(base, base) + " *" * declaration.count("*")


def read_header():
    """Functions, structs and constants by name. The C compiler gives the offsets and values."""
    lines = "\n".join(compatibility.abi())
    functions, structs = {}, {}
    for result, name, arguments in re.findall(r"^function (.*?)(\w+)\((.*)\);", lines, re.M):
        each = [] if arguments == "void" else re.split(r",(?![^(]*\))", arguments)
        functions[name] = [c_spelling(text) for text in (result, *each)]
    offsets = dict(re.findall(r"^field (\S+) offset (\d+)", lines, re.M))
    text = re.sub(r"/\*.*?\*/", "", compatibility.HEADER.read_text(), flags=re.S)
    for name, body in re.findall(r"^struct (\w+) \{(.*?)\};", text, re.M | re.S):
        structs[name] = []
        for member in re.sub(r"\w+ \(\*(\w+)\)\(.*\)", r"void *\1", body).split(";")[:-1]:
            base, names = re.match(
                r"\s*((?:(?:const|struct|enum)\s+)*\w+)(.*)", member, re.S
            ).groups()
            for each in names.split(","):
                field = re.search(r"(\w+)(\[\d+\])?$", each)[1]
                offset = int(offsets[f"{name}.{field}"])
                structs[name].append((field, offset, c_spelling(f"{base} {each}")))
    constants = dict(re.findall(r"^constant CKPT_(\w+) (.*)", lines, re.M))
    constants["SONAME"] = re.search(r"^soname (.*)", lines, re.M)[1]
    proto = "".join(path.read_text() for path in (ROOT / "proto").rglob("*.h"))
    constants["TREE_DEPTH_MAX"] = re.search(r"#define TREE_DEPTH_MAX (\d+)", proto)[1]
    return functions, structs, constants


def ctypes_spelling(cls):
    if cls is None:
        return "void"
    if issubclass(cls, ctypes.Structure):
        return "ckpt_" + snake_case(cls.__name__)
    if issubclass(cls, ctypes.Array):
        return f"char[{ctypes.sizeof(cls)}]"
    if issubclass(cls, ctypes._CFuncPtr):
        return "void *"
    return CODES.get(cls._type_) or ctypes_spelling(cls._type_) + " *"


def python_declarations():
    for name, function in vars(library.library()).items():
        types = [function.restype, *function.argtypes]
        yield "function", f"ckpt_{name}", [ctypes_spelling(each) for each in types]
    for name, value in vars(library).items():
        if isinstance(value, struct.Struct):
            codes = value.format.removesuffix("0P")  # which only pads the end
            ends = [struct.calcsize(codes[: index + 1]) for index in range(len(codes))]
            pairs = zip(codes, ends, strict=True)
            fields = [("", end - struct.calcsize(code), CODES[code]) for code, end in pairs]
            yield "struct", "ckpt_" + name.removesuffix("_STRUCT").lower(), (value.size, fields)
        elif isinstance(value, type) and hasattr(value, "_fields_"):
            fields = [(n, getattr(value, n).offset, ctypes_spelling(t)) for n, t in value._fields_]
            yield "struct", ctypes_spelling(value), (ctypes.sizeof(value), fields)
        elif isinstance(value, int | str) and re.fullmatch(r"[A-Z][A-Z_]*", name):
            yield "constant", name, value
    for code, cls in library._ERRORS.items():
        yield "error", cls.__name__, code


@pytest.fixture(scope="module", params=["python", "julia"])
def declarations(request):
    if request.param == "python":
        return list(python_declarations())
    script = Path(__file__).with_name("declarations.jl")
    return ast.literal_eval(run_julia(f'SOURCE = raw"{SOURCE}"; include(raw"{script}")'))


def fits(declared, c_type):
    """A binding may say `void *` for any pointer, and pass packed bytes as `char *`."""
    if declared == "char *" and c_type in ("void *", "ckpt_tensor *"):
        return True
    if declared.endswith(" *") and c_type.endswith(" *"):
        return declared == "void *" or fits(declared[:-2], c_type[:-2])
    return declared == c_type


def struct_fits(size, fields, c_fields):
    """A binding may lack a struct's last fields, unless its padding lies where C reads them."""
    covered = [field for field in c_fields if field[1] < size]
    return len(fields) == len(covered) and all(
        name in ("", c_name) and offset == c_offset and fits(declared, c_type)
        for (name, offset, declared), (c_name, c_offset, c_type) in zip(
            fields, covered, strict=True
        )
    )


def differences(declarations):
    """The names that a binding declares otherwise than the header does."""
    functions, structs, constants = read_header()
    errors = {(name, -value) for kind, name, value in declarations if kind == "error"}
    found = set()
    for kind, name, value in declarations:
        if kind == "function":
            types = functions.get(name, [])
            same = len(value) == len(types) and all(map(fits, value, types))
        elif kind == "struct":
            same = struct_fits(*value, structs.get(name, []))
        elif kind == "constant":
            same = constants.get(name) == str(value)
        else:  # a class may stand for further codes than the one that is named after it
            same = (name, int(constants.get(snake_case(name).upper(), 0))) in errors
        if not same:
            found.add(name)
    return found


def test_a_binding_declares_what_the_header_does(declarations):
    assert differences(declarations) == set()


PLANTED = {
    "ckpt_save_wait": ("ckpt_save *save, int64_t timeout_ms", "ckpt_save *save, int timeout_ms"),
    "ckpt_save_id": ("int64_t ckpt_save_id", "uint64_t ckpt_save_id"),
    "ckpt_close": ("void ckpt_close(", "void ckpt_close(bool now, "),
    "ckpt_list_get": ("struct ckpt_info *ckpt_list_get", "struct ckpt_pair *ckpt_list_get"),
    "ckpt_list_count": ("ckpt_list_count", "ckpt_list_size"),
    "ckpt_info": ("bool complete, healthy", "bool healthy, complete"),
    "ckpt_metric": ("\tdouble value;", "\tint64_t value;"),
    "ckpt_tensor": ("\tbool cuda;", "\tbool cuda, pinned;"),
    "ckpt_node_info": ("\tsize_t child_count;", "\tuint32_t child_count;"),
    "CYCLE": ("CKPT_CYCLE = 15", "CKPT_CYCLE = 16"),
    "Busy": ("(-EBUSY)", "(-EAGAIN)"),
}


def test_each_planted_difference_is_found(declarations, tmp_path, monkeypatch):
    text = compatibility.HEADER.read_text()
    for old, new in PLANTED.values():
        text = text.replace(old, new)
    monkeypatch.setattr(compatibility, "HEADER", tmp_path / "ckpt.h")
    compatibility.HEADER.write_text(text)
    assert differences(declarations) == set(PLANTED)
