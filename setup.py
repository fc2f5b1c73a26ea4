"""Installs the two plain scripts from examples/ as top-level modules. All else is in pyproject.toml."""

from setuptools import setup
from setuptools.command.build_py import build_py


class BuildModules(build_py):
    def find_modules(self) -> list[tuple[str, str, str]]:
        """An editable install looks a single module up in `package-dir`, and a wheel by itself does not."""
        return [("", name, f"{self.package_dir.get(name, name)}.py") for name in self.py_modules]


setup(cmdclass={"build_py": BuildModules})
