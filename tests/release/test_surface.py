import re
from pathlib import Path

import pytest

from tests.release import surface

HERE = Path(__file__).parent
PINNED = (HERE / "public.txt").read_text().splitlines()


def owner(line):
    return re.split(r"\((?=\w+: )", line)[0]


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
def test_every_released_name_parameter_and_flag_is_still_there():
    found = {*surface.names(), *surface.flags()}
    missing = [line for line in PINNED if line not in found]
    # One experiment's flag may since have become every experiment's.
    assert not [x for x in missing if re.sub(r"^(experiments\.)\w+ ", r"\1* ", x) not in found]


def test_no_function_or_class_needs_a_new_argument():
    known = {owner(line) for line in PINNED}
    required = {line for line in surface.names() if line.endswith(")") and "=" not in line}
    assert not {line for line in required if owner(line) in known} - set(PINNED)


def test_the_manual_names_every_public_name():
    manual = "".join((HERE / f"../../docs/{page}.md").read_text() for page in ("api", "extending"))
    listed = {name for names in surface.NAMES.values() for name in re.split(r"[ .]", names)}
    assert not listed - set(re.findall(r"\w+", manual))
