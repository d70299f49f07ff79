"""Fail unless each dependency is installed at its declared minimum, which is otherwise untested."""

import sys
import tomllib
from importlib.metadata import version
from pathlib import Path

from packaging.requirements import Requirement
from packaging.version import Version

project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
untested = [
    f"{requirement} resolves to {version(requirement.name)}: raise its minimum"
    for requirement in map(Requirement, project["dependencies"])
    if Version(version(requirement.name))
    not in {Version(bound.version) for bound in requirement.specifier}
]
sys.exit("\n".join(untested) or None)
