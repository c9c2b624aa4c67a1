"""The files that `reprise init` copies into a project."""

from pathlib import Path

from rank_runtime.errors import BadInput

NAMES = ("train.yaml", "trainer.py", "prefect.yaml", "reprise.schema.json")
FOLDER = Path(__file__).parent


def write_starter(project: Path) -> dict[str, list[str]]:
    """Copy each file unless the project has one of that name. Returns which were written, and which kept."""
    done: dict[str, list[str]] = {"written": [], "kept": []}
    for name in NAMES:
        try:
            with (project / name).open("xb") as file:
                file.write((FOLDER / name).read_bytes())
            done["written"].append(name)
        except FileExistsError:
            done["kept"].append(name)
        except OSError as error:
            raise BadInput(
                f"{project / name}: {error.strerror}. Run this in a folder that you can write to."
            ) from None
    return done
