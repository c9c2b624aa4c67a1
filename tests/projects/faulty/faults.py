"""Faults that a rank inflicts on itself. Each fires once, and leaves a file to show that it did."""

import os
import signal
import threading
import time
from contextlib import suppress
from pathlib import Path

import torch

import rank_runtime as rt

CRAWL_FROM_STEP = 11
BREAK_AT_STEP = 15


class Faults:
    """While `folder` holds a file named `crawl`, a step takes the seconds in it, so a test has time to act.

    A file named `hold` names a step that must not begin yet.
    """

    def __init__(self, folder, plan, crawl_in, broken_nodes=()):
        self.broken_nodes = broken_nodes
        self.folder, self.plan, self.crawl_in = Path(folder), plan, crawl_in

    def before_step(self, step):
        ctx = rt.context()
        if step == BREAK_AT_STEP and os.environ.get("SLURMD_NODENAME") in self.broken_nodes:
            raise RuntimeError("CUDA error: uncorrectable ECC error encountered")
        for number, fault in enumerate(self.plan):
            is_here = (fault.get("element", 0), fault.rank, fault.step) == (ctx.element, ctx.rank, step)
            fired = self.folder / f"fired-{number}"
            if is_here and not fired.exists():
                getattr(self, fault.kind)(lambda fired=fired: fired.write_text(str(time.time())))
        if step >= CRAWL_FROM_STEP and ctx.element in self.crawl_in:
            with suppress(FileNotFoundError):
                time.sleep(float((self.folder / "crawl").read_text()))
        with suppress(FileNotFoundError):
            while step >= int((self.folder / "hold").read_text()):
                time.sleep(0.3)

    def kill(self, fire):
        fire()
        os.kill(os.getpid(), signal.SIGKILL)

    def stop(self, fire):
        fire()
        os.kill(os.getpid(), signal.SIGSTOP)
        time.sleep(3600)  # The rank is continued so that it can write its stack, and must still be here then.

    def sleep(self, fire):
        fire()
        time.sleep(3600)

    def warn(self, fire):
        fire()
        os.kill(os.getpid(), signal.SIGUSR1)
        time.sleep(1)  # So that the steps which are left cannot outrun the ranks' agreement.

    def outlast_the_signal(self, fire):
        """A step that goes on for ten seconds after Slurm has begun to end the job."""
        fire()
        while "RUNNING" in os.popen("squeue -h -j $SLURM_JOB_ID -o %T").read():
            time.sleep(0.5)
        time.sleep(10)

    def error(self, fire):
        fire()
        raise ValueError("a planted error")

    def kill_after_save(self, fire):
        self._wait_for_the_save()
        self.kill(fire)

    def kill_in_next_save(self, fire):
        self._in_next_save(lambda: self.kill(fire))

    def fill_disk_in_next_save(self, fire):
        def write_to_a_full_disk():
            fire()
            Path("/dev/full").write_bytes(b"the rest")

        self._in_next_save(write_to_a_full_disk)

    def truncate_and_kill(self, fire):
        """The fault must be planned for the step after a checkpoint."""
        root = Path(rt.context().config.job.metadata.checkpoint_dir).parent
        while list(root.glob("unfinished-*")) or len(list(root.glob("step-*"))) < 2:
            time.sleep(0.05)
        os.truncate(max(root.glob("step-*")) / "rank-000000.pt", 1000)
        self.kill(fire)

    def _wait_for_the_save(self):
        """A checkpoint is written in the background, and on a slow disk that takes many steps."""
        for thread in threading.enumerate():
            if thread.name == "reprise-checkpoint":
                thread.join()

    def _in_next_save(self, act):
        self._wait_for_the_save()
        real_save = torch.save

        def broken_save(state, file, **options):
            if isinstance(file, str | Path):  # The script's own save, and not the checkpoint.
                return real_save(state, file, **options)
            torch.save = real_save
            file.write(b"the first half")
            file.flush()
            return act()

        torch.save = broken_save
