#!/usr/bin/env python3
"""Writes include/rankweave.f90 from include/rankweave.h and apps/capi/module.f90.in.

With --check it writes nothing, and fails if the module is out of date.

Each C function gets an interface. One that takes strings or factors gets a wrapper that converts them, and one that
takes typed data also gets a form for arrays of each Fortran type. What a C type cannot say about an argument, such as
that it may be null, is decided by its name, in the tables below.
"""

import argparse
import re
import string
import sys
import textwrap
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
HEADER = ROOT / "include/rankweave.h"
TEMPLATE = ROOT / "apps/capi/module.f90.in"
MODULE = ROOT / "include/rankweave.f90"
NOTICE = (
    "scripts/generate_fortran.py writes this file. Change rankweave.h or apps/capi/module.f90.in instead."
)

# Functions whose wrappers are in the template.
WRAPPED_BY_HAND = {"error_message", "gemm_report", "version", "init_fortran", "write", "read_text_attribute"}
# Pointers that may be null.
OPTIONAL = {"send_offsets", "recv_offsets", "options", "output", "message", "residual", "trail"}
OPTIONAL |= {"ghosts", "axes", "slice", "sizes", "starts"}
# Pointers to several values, besides those to constant numbers.
LISTS = {"recv_counts", "recv_rows", "matrices", "sizes", "starts", "values"}
# The scalars of a product, which may be of any numeric type.
FACTORS = {"alpha", "beta"}
# Pointers to elements of the call's `type`, or to a section of them.
DATA = {"data", "send", "recv", "piece"}
# Functions whose pointers are all to device memory, and so are never Fortran's arrays.
ON_DEVICE = {"group_all_to_allv_counted", "group_dispatch", "group_combine"}
# Fields that do not start as 0.
DEFAULTS = {"storage": "RANKWEAVE_COLUMN_MAJOR"}

NUMBERS = {"int": "integer(c_int)", "int64_t": "integer(c_int64_t)", "double": "real(c_double)"}
ELEMENTS = {
    "f32": "real(c_float)",
    "f64": "real(c_double)",
    "c64": "complex(c_float_complex)",
    "c128": "complex(c_double_complex)",
    "i8": "integer(c_int8_t)",
    "i16": "integer(c_int16_t)",
    "i32": "integer(c_int32_t)",
    "i64": "integer(c_int64_t)",
}


@dataclass(frozen=True)
class Argument:
    c_type: str
    name: str


@dataclass(frozen=True)
class Function:
    result: str
    # Without "rankweave_".
    name: str
    arguments: list[Argument]

    def data(self) -> list[Argument]:
        """The arguments that an array can stand for."""
        is_typed = Argument("int", "type") in self.arguments and self.name not in ON_DEVICE
        return [argument for argument in self.arguments if is_typed and argument.name in DATA]

    def needs_wrapper(self) -> bool:
        return self.name in WRAPPED_BY_HAND or any("char" in argument.c_type for argument in self.arguments)


def parse_arguments(function: str, text: str) -> list[Argument]:
    if function in ON_DEVICE:
        text = text.replace("int64_t*", "void*")
    return [Argument(*one) for one in re.findall(r"\s*([^,]+) (\w+)", text)]


class Header:
    def __init__(self, text: str) -> None:
        text = re.sub(r"/\*.*?\*/", "", text, flags=re.DOTALL)
        self.constants: dict[str, str] = dict(
            re.findall(r"^#define (RANKWEAVE_\w+) (\d+)", text, re.MULTILINE)
        )
        self.handles = set(re.findall(r"typedef struct \w+\* (\w+);", text))
        self.callbacks = set(re.findall(r"typedef \w+ \(\*(\w+)\)", text))
        self.structs: dict[str, str] = dict(re.findall(r"typedef struct (\w+) \{(.*?)\}", text, re.DOTALL))
        self.functions = [
            Function(result, name, parse_arguments(name, arguments))
            for result, name, arguments in re.findall(
                r"^(int|const char\*) rankweave_(\w+)\((.*?)\);", text, re.MULTILINE | re.DOTALL
            )
        ]

    def value_type(self, c_type: str) -> str | None:
        """The Fortran type of what C passes as it is, or None for a pointer to such a thing."""
        if c_type in self.handles or c_type in ("void*", "const void*"):
            return "type(c_ptr)"
        if c_type in self.callbacks:
            return "type(c_funptr)"
        if c_type in self.structs:
            return f"type({c_type})"
        return "integer(c_signed_char)" if c_type == "char" else NUMBERS.get(c_type)

    def declare(self, argument: Argument) -> str:
        """The dummy argument that matches a C argument."""
        c_type, name = argument.c_type, argument.name
        if fortran_type := self.value_type(c_type):
            return f"{fortran_type}, value :: {name}"
        optional = ", optional" if name in OPTIONAL else ""
        if c_type == "const char*":
            return f"character(kind=c_char), intent(in){optional} :: {name}(*)"
        if c_type == "const char* const*":
            return f"type(c_ptr), intent(in) :: {name}(*)"
        if c_type == "const char**":
            return f"type(c_ptr), intent(out) :: {name}"
        is_input = c_type.startswith("const ")
        target = c_type.removeprefix("const ").removesuffix("*")
        fortran_type = self.value_type(target)
        if fortran_type is None:
            sys.exit(f"generate_fortran.py: no rule for the argument `{c_type} {name}`")
        shape = "(*)" if name in LISTS or (is_input and target in NUMBERS) else ""
        # A group sets an output after the call has returned.
        attributes = "intent(in)" if is_input else "intent(out), target"
        return f"{fortran_type}, {attributes}{optional} :: {name}{shape}"


def names(arguments: Iterable[Argument]) -> str:
    return ", ".join(argument.name for argument in arguments)


def block(first: str, body: Iterable[str], last: str) -> list[str]:
    return [first, *(f"  {line}" for line in body), last]


def derived_type(header: Header, name: str) -> list[str]:
    fields = []
    for c_type, declarators in re.findall(r"\s*(\S+) ([^;]+);", header.structs[name]):
        zero = "c_null_ptr" if c_type == "void*" else "0"
        components = [one.replace("[", "(").replace("]", ")") for one in declarators.split(", ")]
        initialised = ", ".join(f"{one} = {DEFAULTS.get(one, zero)}" for one in components)
        fields.append(f"{header.value_type(c_type)} :: {initialised}")
    return block(f"type, bind(c), public :: {name}", fields, "end type")


def interface(header: Header, function: Function) -> list[str]:
    """The C function, under its own name unless a wrapper takes that."""
    name, arguments = function.name, function.arguments
    result = "integer(c_int)" if function.result == "int" else "type(c_ptr)"
    if function.needs_wrapper():
        first = f'{result} function c_{name}({names(arguments)}) bind(c, name="rankweave_{name}")'
    else:
        first = f"{result} function rankweave_{name}({names(arguments)}) bind(c)"
    body = block(first, ["import", *map(header.declare, arguments)], "end function")
    if not function.data():
        return block("interface", body, "end interface")
    forms = ", ".join(f"{name}_{element}" for element in ELEMENTS)
    return block(f"interface rankweave_{name}", [*body, f"module procedure {forms}"], "end interface")


def wrapper(header: Header, function: Function) -> list[str]:
    """The function with Fortran's strings, and factors of any type."""
    dummies, variables, statements, actuals = [], [], [], []
    for argument in function.arguments:
        name = argument.name
        if argument.c_type == "char":
            dummies.append(f"character(*), intent(in) :: {name}")
            actuals.append(f"letter({name})")
        elif argument.c_type == "const char*" and name in OPTIONAL:
            # An array that is not allocated is an absent argument.
            dummies.append(f"character(*), intent(in), optional :: {name}")
            variables.append(f"character(kind=c_char), allocatable :: c_{name}(:)")
            statements.append(f"if (present({name})) allocate (c_{name}, source=to_c({name}))")
            actuals.append(f"c_{name}")
        elif argument.c_type == "const char*":
            dummies.append(f"character(*), intent(in) :: {name}")
            actuals.append(f"to_c({name})")
        elif name in FACTORS:
            dummies.append(f"class(*), intent(in) :: {name}")
            variables.append(f"complex(c_double_complex), target :: c_{name}")
            c_type = "type_of(c)" if Argument("rankweave_array", "c") in function.arguments else "c%type"
            actuals.append(f"factor({name}, {c_type}, c_{name})")
        else:
            dummies.append(header.declare(argument).replace(", value ::", ", intent(in) ::"))
            actuals.append(name)
    return block(
        f"integer(c_int) function rankweave_{function.name}({names(function.arguments)}) result(outcome)",
        [*dummies, *variables, *statements, f"outcome = c_{function.name}({', '.join(actuals)})"],
        "end function",
    )


def array_form(header: Header, function: Function, element: str) -> list[str]:
    """The function with arrays of one type for its data."""
    data = function.data()
    is_piece = data[0].name == "piece"
    implied = {
        "type": f"RANKWEAVE_{element.upper()}" + ("" if is_piece else " + RANKWEAVE_STRIDED"),
        "count": f"elements(of_{data[0].name})",
        "send_count": "elements(of_send)",
        "recv_count": "elements(of_recv)",
        "rows": "size(destinations, kind=c_int64_t)",
        "width": "row_width(of_send)",
    }
    kept = [argument for argument in function.arguments if argument.name not in implied]
    dummies = []
    for argument in kept:
        if argument not in data:
            dummies.append(header.declare(argument).replace("destinations(*)", "destinations(:)"))
        elif is_piece or function.name.startswith("group_"):
            # Only a target can be passed as a pointer, so the compiler refuses whatever it would have to copy.
            dummies.append(f"{ELEMENTS[element]}, pointer, intent(in) :: {argument.name}(..)")
        else:
            intent = "in" if argument.c_type.startswith("const ") else "inout"
            dummies.append(f"{ELEMENTS[element]}, target, intent({intent}) :: {argument.name}(..)")
    passed = "by_index" if is_piece else "c_loc"
    actuals = [
        f"{passed}(of_{argument.name})" if argument in data else implied.get(argument.name, argument.name)
        for argument in function.arguments
    ]
    # Without bind(c), gfortran 12 passes the wrong address for a component of an array, such as particles(:)%x.
    return block(
        f'integer(c_int) function {function.name}_{element}({names(kept)}) result(outcome) bind(c, name="")',
        [
            *dummies,
            "type(rankweave_section), target :: " + ", ".join(f"of_{one.name}" for one in data),
            *(f"call describe_{element}({one.name}, of_{one.name})" for one in data),
            f"outcome = rankweave_{function.name}({', '.join(actuals)})",
        ],
        "end function",
    )


def describer(header: Header, element: str) -> list[str]:
    """Finds an array's strides from the addresses of its elements, which needs no compiler's descriptor."""
    cases = ["rank (0); at(along) = c_loc(array)"]
    for rank in range(1, int(header.constants["RANKWEAVE_MAX_DIMENSIONS"]) + 1):
        subscripts = ", ".join(f"i({dimension})" for dimension in range(1, rank + 1))
        cases.append(f"rank ({rank}); at(along) = c_loc(array({subscripts}))")
    addresses = block(
        "do along = 0, merge(rank(array), -1, all(extents(1:rank(array)) > 0))",
        [
            "i(1:rank(array)) = lbound(array, kind=c_int64_t)",
            "if (extents(along) > 1) i(along) = i(along) + 1",
            "select rank (array)",
            *cases,
            "end select",
        ],
        "end do",
    )
    return block(
        f'subroutine describe_{element}(array, section) bind(c, name="")',
        [
            f"{ELEMENTS[element]}, pointer, intent(in) :: array(..)",
            "type(rankweave_section), intent(inout) :: section",
            "integer(c_int64_t) :: extents(0:RANKWEAVE_MAX_DIMENSIONS), i(0:RANKWEAVE_MAX_DIMENSIONS)",
            "type(c_ptr) :: at(0:RANKWEAVE_MAX_DIMENSIONS)",
            "integer :: along",
            "at(:rank(array)) = c_null_ptr",
            "! A pointer that is not associated becomes one element at null, which is refused.",
            *block(
                "if (.not. associated(array)) then",
                ["call fill(section, extents(1:0), at)", "return"],
                "end if",
            ),
            "extents(0) = 1",
            "extents(1:rank(array)) = shape(array, c_int64_t)",
            *addresses,
            "call fill(section, extents(1:rank(array)), at)",
        ],
        "end subroutine",
    )


def declarations(header: Header) -> Iterator[list[str]]:
    yield [
        f"integer(c_int), parameter, public :: {name} = {value}" for name, value in header.constants.items()
    ]
    for name in header.structs:
        yield derived_type(header, name)
    for function in header.functions:
        yield interface(header, function)
    public = [f"rankweave_{one.name}" for one in header.functions if one.name not in WRAPPED_BY_HAND]
    yield [f"public :: {', '.join(public)}"]


def procedures(header: Header) -> Iterator[list[str]]:
    for function in header.functions:
        if function.needs_wrapper() and function.name not in WRAPPED_BY_HAND:
            yield wrapper(header, function)
    for element in ELEMENTS:
        yield describer(header, element)
        for function in filter(Function.data, header.functions):
            yield array_form(header, function, element)


def source(paragraphs: Iterable[list[str]]) -> str:
    """Indents the lines, and continues those that are long."""

    def continued(line: str) -> str:
        indent = " " * (len(line) - len(line.lstrip()) + 6)
        return " &\n".join(textwrap.wrap(f"  {line}", 120, subsequent_indent=indent, break_on_hyphens=False))

    return "\n".join("".join(f"{continued(line)}\n" for line in lines) for lines in paragraphs)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--check", action="store_true", help="only check that the module is up to date")
    header = Header(HEADER.read_text())
    module = string.Template(TEMPLATE.read_text()).substitute(
        notice=NOTICE,
        declarations=source(declarations(header)).rstrip(),
        procedures=source(procedures(header)),
    )
    if not parser.parse_args().check:
        MODULE.write_text(module)
    elif MODULE.read_text() != module:
        sys.exit("include/rankweave.f90 is out of date: run scripts/generate_fortran.py")


if __name__ == "__main__":
    main()
