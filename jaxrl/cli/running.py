"""What every command shares: flags from a dataclass, and exit statuses."""

import argparse
import gc
import sys
from collections.abc import Callable, Sequence
from decimal import Decimal, InvalidOperation
from typing import Any, NoReturn

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from jaxrl.errors import InputError, RunError

_RULES = ConstructorRegistry()


@_RULES.primitive_rule
def _whole_numbers(info: PrimitiveTypeInfo) -> PrimitiveConstructorSpec[int] | None:
    if info.type is not int:
        return None
    return PrimitiveConstructorSpec(
        nargs=1,
        metavar="INT",
        instance_from_str=lambda words: whole_number(words[0]),
        is_instance=lambda value: isinstance(value, int),
        str_from_instance=lambda value: [str(value)],
    )


def whole_number(text: str) -> int:
    """Parses an integer, also in the forms 1e6, 1.5e6 and 1_000_000."""
    try:
        number = Decimal(text)
        if number == number.to_integral_value() and abs(number) < 10**30:
            return int(number)
    except InvalidOperation:
        pass
    raise ValueError(f"{text!r} is not a whole number such as 1000000 or 1e6")


def parse(shape: Any, args: Sequence[str], **options: Any) -> Any:
    """Parses `args` into the dataclass `shape` with tyro, accepting integers such as 1e6."""
    return tyro.cli(shape, args=args, registry=_RULES, **options)


def take_repeated(args: Sequence[str], *fields: str) -> tuple[dict[str, Any], list[str]]:
    """Splits `args` into all values of these fields' flags, and the rest. tyro keeps the last."""
    parser = argparse.ArgumentParser(add_help=False, allow_abbrev=False, usage=argparse.SUPPRESS)
    for field in fields:
        flags = dict.fromkeys([f"--{field.replace('_', '-')}", f"--{field}"])
        parser.add_argument(*flags, action="extend", nargs="+", default=[])
    found, others = parser.parse_known_args(args)
    return {field: tuple(values) for field, values in vars(found).items()}, others


def split_at_and(args: Sequence[str]) -> list[list[str]]:
    """Splits the flags of several runs, which have --and between them."""
    groups: list[list[str]] = [[]]
    for word in args:
        if word == "--and":
            groups.append([])
        else:
            groups[-1].append(word)
    return groups


def exit_with(command: Callable[[], int]) -> NoReturn:
    """Runs `command` and exits with the status that it returns.

    Bad input prints one message and gives status 2, a failed run gives 1, and Ctrl-C 130.
    """
    gc.set_threshold(100_000, 20, 100)  # importing and tracing make objects by the million
    try:
        sys.exit(command())
    except (InputError, RunError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
    except KeyboardInterrupt:
        sys.exit(130)
