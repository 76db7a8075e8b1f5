"""What every command shares: flags from a dataclass, and exit statuses."""

import gc
import sys
from collections.abc import Callable, Sequence
from dataclasses import make_dataclass, replace
from decimal import Decimal, InvalidOperation
from itertools import chain
from typing import Any, NoReturn, TypeAlias

import tyro
from tyro.constructors import ConstructorRegistry, PrimitiveConstructorSpec, PrimitiveTypeInfo

from jaxrl.errors import InputError, RunError, require

# The words of each time that the flag is given; tyro would keep only the last.
Repeated: TypeAlias = tyro.conf.UseAppendAction[tuple[tuple[str, ...], ...]]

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


def parse(shape: Any, args: Sequence[str], *repeated: str, **options: Any) -> Any:
    """Parses `args` into the dataclass `shape` with tyro, accepting integers such as 1e6.

    The flags of the `repeated` fields add their words to the default each time that they are given.
    """
    if not repeated:
        return tyro.cli(shape, args=args, registry=_RULES, **options)
    found, args = take(make_dataclass("Repeats", [(x, Repeated, ()) for x in repeated]), args)
    flags, added = parse(shape, args, **options), {}
    for name, times in vars(found).items():
        require(all(times), f"--{name.replace('_', '-')} takes at least one value.")
        added[name] = tuple(chain(getattr(flags, name), *times))
    return replace(flags, **added)


def take(shape: Any, args: Sequence[str]) -> tuple[Any, list[str]]:
    """Parses the flags of `shape` before any --, and returns them with all other words."""
    own, rest = split_at_dashes(args)
    flags, others = parse(shape, own, add_help=False, return_unknown_args=True)
    return flags, [*others, *rest]


def split_at_dashes(args: Sequence[str]) -> tuple[Sequence[str], Sequence[str]]:
    """Splits the words before the first -- from the rest, which begins with it."""
    end = args.index("--") if "--" in args else len(args)
    return args[:end], args[end:]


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
