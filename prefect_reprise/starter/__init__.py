"""The files that `reprise init` copies into a project."""

from pathlib import Path

from prefect_reprise.tasks.find import unique_name
from rank_runtime.errors import BadInput

NAMES = ("train.yaml", "trainer.py", "prefect.yaml", "reprise.schema.json")
FOLDER = Path(__file__).parent


def write_starter(project: Path) -> dict[str, list[str]]:
    """Copy each file unless the project has one of that name. Returns which were written, and which kept."""
    done: dict[str, list[str]] = {"written": [], "kept": []}
    for name in NAMES:
        try:
            with (project / name).open("xb") as file:
                text = (FOLDER / name).read_bytes()
                file.write(
                    text.replace(b"project: my-project", f'project: "{unique_name(project)}"'.encode())
                )
            done["written"].append(name)
        except FileExistsError:
            done["kept"].append(name)
        except OSError as error:
            raise BadInput(
                f"{project / name}: {error.strerror}. Run this in a folder that you can write to."
            ) from None
    return done
