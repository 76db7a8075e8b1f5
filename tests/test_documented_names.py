"""The manual names only things that exist."""

import pkgutil
import re
from pathlib import Path

import pytest

DOCS = Path(__file__).parents[1] / "docs"
# Such as `jaxrl.train(config)` and `jaxrl.agents.ppo:PPO`.
FULL_NAME = r"`(jaxrl(?:[.:]\w+)+)[`(]"
# A table's row that starts with a module or a class, and goes on with what that holds.
ROW = r"^\| (?:In )?`(jaxrl[\w.:]+)`(?::| \|) (`.*)"
# In such a row: a class, a call or a dotted name. Other words may be arguments.
MEMBER = r"`([A-Z]\w+(?=`)|\w+(?=\()|\w+\.[A-Z]\w+)"


@pytest.mark.parametrize("page", ["api.md", "extending.md"])
def test_a_page_s_names_exist(page):
    text = (DOCS / page).read_text()
    names = re.findall(FULL_NAME, text)
    for owner, cells in re.findall(ROW, text, re.MULTILINE):
        names += [f"{owner}.{member}" for member in re.findall(MEMBER, cells)]
    assert names
    for name in names:
        pkgutil.resolve_name(name)
