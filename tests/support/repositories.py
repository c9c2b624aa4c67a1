"""Git repositories, packages and environments that tests make for themselves."""

import os
import site
import subprocess
import sys
from pathlib import Path

from uv import find_uv_bin

from tests.support import wheel_backend
from tests.support.without_prefect import write_files


def git(folder, *arguments):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid", "-c", "commit.gpgsign=false"]
    return subprocess.check_output(["git", "-C", folder, *identity, *arguments], text=True).strip()


def commit(folder, subject, files=None):
    write_files(folder, files or {})
    if not (folder / ".git").exists():
        git(folder, "init", "--quiet")
    git(folder, "add", "--all")
    git(folder, "commit", "--quiet", "--allow-empty", "--message", subject)
    return git(folder, "rev-parse", "HEAD")


def edit(path, old, new):
    text = path.read_text()
    assert old in text
    path.write_text(text.replace(old, new))


def write_package(folder, name, version, source):
    """The source of a package of one module, which builds without a download."""
    build = '[build-system]\nrequires = []\nbuild-backend = "wheel_backend"\nbackend-path = ["."]\n'
    files = {
        "pyproject.toml": f'{build}[project]\nname = "{name}"\nversion = "{version}"\n',
        "wheel_backend.py": Path(wheel_backend.__file__).read_text(),
        f"{name}.py": source,
    }
    write_files(folder, files)
    return folder


def publish_wheel(index, name, version, source):
    """Add a wheel to a folder that serves as a package index."""
    (folder := index / name).mkdir(parents=True, exist_ok=True)
    wheel_backend.write_wheel(folder, name, version, {f"{name}.py": source})
    (folder / "index.html").write_text(
        "".join(f'<a href="{each.name}">{each.name}</a>' for each in folder.glob("*.whl"))
    )


def uv(*arguments):
    subprocess.run([find_uv_bin(), "--quiet", *map(str, arguments)], check=True, cwd="/", env=os.environ)


def make_environment(folder):
    """A venv that has the tests' own packages behind those that are installed into it."""
    uv("venv", f"--python={sys.executable}", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    (packages / "tests.pth").write_text(f"import site; site.addsitedir({site.getsitepackages()[0]!r})\n")
    return folder


def install(environment, *requirements):
    uv("pip", "install", "--no-deps", "--reinstall", f"--python={environment}", *requirements)
