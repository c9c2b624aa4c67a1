"""A build backend for packages of one module, which needs nothing but Python."""

import base64
import hashlib
import tomllib
import zipfile
from pathlib import Path


def write_wheel(folder, name, version, files):
    info = f"{name}-{version}.dist-info"
    files = files | {
        f"{info}/METADATA": f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n",
        f"{info}/WHEEL": "Wheel-Version: 1.0\nRoot-Is-Purelib: true\nTag: py3-none-any\n",
    }
    record = [f"{info}/RECORD,,"]
    with zipfile.ZipFile(path := Path(folder, f"{name}-{version}-py3-none-any.whl"), "w") as wheel:
        for file, text in files.items():
            wheel.writestr(file, text)
            digest = base64.urlsafe_b64encode(hashlib.sha256(text.encode()).digest()).decode().rstrip("=")
            record.append(f"{file},sha256={digest},{len(text)}")
        wheel.writestr(f"{info}/RECORD", "\n".join(record))
    return path.name


def _project():
    project = tomllib.loads(Path("pyproject.toml").read_text())["project"]
    return project["name"], project["version"]


def build_wheel(wheel_directory, config_settings=None, metadata_directory=None):
    name, version = _project()
    return write_wheel(wheel_directory, name, version, {f"{name}.py": Path(f"{name}.py").read_text()})


def build_editable(wheel_directory, config_settings=None, metadata_directory=None):
    name, version = _project()
    return write_wheel(wheel_directory, name, version, {f"{name}.pth": f"{Path.cwd()}\n"})
