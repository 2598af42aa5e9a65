"""Where the tests find other programs."""

import os
import shutil
from pathlib import Path

REPOSITORY = Path(__file__).parents[2]
TOOLS = REPOSITORY / ".tools" / "bin"
SEARCH_PATH = os.pathsep.join([str(TOOLS), *os.get_exec_path()])


def find_program(name):
    """Its path, or None. What `make test` installed comes first."""
    return shutil.which(name, path=SEARCH_PATH)
