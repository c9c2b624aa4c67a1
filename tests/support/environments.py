"""Training environments that have only torch, and an Apptainer image of one."""

import os
import shutil
import subprocess
import sys
import sysconfig
from importlib.metadata import distribution
from pathlib import Path

from tests.support.repositories import uv
from tests.support.user import REPOSITORY

_TORCH = (
    "torch",
    "filelock",
    "typing_extensions",
    "sympy",
    "mpmath",
    "networkx",
    "jinja2",
    "markupsafe",
    "fsspec",
)
APPTAINER = shutil.which("apptainer", path=f"{os.environ['PATH']}:{REPOSITORY}/.tools/bin")


def only_torch(folder):
    """Its packages are links to this environment's."""
    uv("venv", f"--python={sys.executable}", folder)
    (packages,) = folder.glob("lib/*/site-packages")
    for top in {file.parts[0] for name in _TORCH for file in distribution(name).files} - {
        "..",
        "__pycache__",
    }:
        (packages / top).symlink_to(Path(sysconfig.get_path("purelib"), top))
    return packages


def build_image(folder):
    """Return an image that has a mark and the top folders, and the mounts that give it this machine's system."""
    system = [
        Path("/usr"),
        Path("/etc/ld.so.cache"),
        Path(sys.base_prefix),
        Path(sys.prefix),
    ]
    for name in ("usr", "etc", "tmp", "proc", "sys", "dev", "var/tmp", "opt"):
        (folder / "root" / name).mkdir(parents=True)
    for name in ("bin", "lib", "lib64", "sbin"):
        (folder / "root" / name).symlink_to(f"usr/{name}")
    for name in ("passwd", "group"):
        (folder / "root/etc" / name).touch()
    only_torch(folder / "root/opt/env")
    (folder / "root/opt/mark").write_text("inside")
    image = folder / "train.sif"
    env = os.environ | {"PATH": f"{Path(APPTAINER).parent}:{os.environ['PATH']}"}
    subprocess.run([APPTAINER, "--quiet", "build", image, folder / "root"], check=True, env=env)
    return image, list(map(str, system))
