"""The site.yaml that `reprise init` proposes, from what Slurm says."""

import json
import os

from prefect_reprise.tasks.config.site_file import site_file
from prefect_reprise.tasks.config.slurm_site import SlurmSite
from rank_runtime.config.schema import Slurm
from rank_runtime.errors import BadInput
from rank_runtime.record.files import write_once

_SCRATCH_VARIABLES = ("SCRATCH", "SCRATCH_DIR", "WORK")


def write_site_file() -> str | None:
    """Write the file and return its path, unless it exists or there is no Slurm."""
    site = SlurmSite()
    if site_file().exists() or site.error:
        return None
    try:
        write_once(site_file(), proposal(site))
    except OSError as error:
        raise BadInput(
            f"{site_file()}: {error.strerror}. Set REPRISE_HOME to a folder that you can write to."
        ) from None
    return str(site_file())


def proposal(site: SlurmSite) -> str:
    """All lines are comments, but for an account where Slurm's default cannot submit and there is one other."""
    accounts = site.accounting.usable_accounts if site.accounting else []
    default = site.association(Slurm())
    has_no_choice = len(accounts) == 1 and not (default and default.can_submit)
    partitions = sorted(site.partitions.values(), key=lambda each: not each.has_gpus)
    offered = ", ".join(each.name + " (GPUs)" * each.has_gpus for each in partitions) or "Slurm hides them"
    scratch = next((os.environ[name] for name in _SCRATCH_VARIABLES if os.environ.get(name)), "/scratch/you")
    partition = json.dumps(partitions[0].name if partitions else "NAME")
    lines = [
        "# The lowest layer of every config that you launch. Remove the # before what you need.",
        f"{'' if has_no_choice else '# '}job.scheduler.slurm.account: {json.dumps(next(iter(accounts), 'NAME'))}"
        + (f" # You can submit under: {', '.join(accounts)}." if accounts else ""),
        f"# job.scheduler.slurm.partition: {partition} # Partitions: {offered}.",
        f"# job.run_dir: {json.dumps(f'{scratch}/runs')} # It needs room for checkpoints, and all nodes must see it.",
        "# job.store.url: s3://BUCKET/PREFIX",
        "# job.store.credentials: ~/.reprise/credentials.json",
    ]
    return "\n".join(lines) + "\n"
