"""Controls when modules in the current folder can be imported, since it may be untrusted.

It may be someone else's run folder. Dependencies try optional imports, so a file such as libtpu.py
on the path runs without being asked for. The folder therefore joins the path only once the user has
named or trusted code.
"""

import os
import sys


def allow_current_folder() -> None:
    """Adds the current folder to the import path, after the installed packages.

    Call it before importing a module that the user named.
    """
    if (folder := os.getcwd()) not in sys.path:  # noqa: PTH109  # pathlib may be the folder's
        sys.path.append(folder)


# `python -m jaxrl` puts the folder first, and imports the package before it reaches __main__.
if sys.argv[:1] == ["-m"] and sys.orig_argv[-len(sys.argv)] in ("jaxrl", "-mjaxrl"):
    del sys.path[: not sys.flags.safe_path]
