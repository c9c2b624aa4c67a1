"""Prints a digest of the parameters after each optimizer step, and inflicts the attempt's fault from PUBLIC_FAULTS."""

import hashlib
import itertools
import os
import signal
import sys
import threading

import wrapt


def watch_steps(torch):
    from torch.optim.optimizer import register_optimizer_step_post_hook

    counts = itertools.count(1)

    def after_step(optimizer, *_):
        rank = (module := sys.modules.get("rank_runtime.loop.rank")) and module.Rank.current
        faults = os.environ["PUBLIC_FAULTS"].split()[rank.context.attempt :] if rank else []
        name, _, planned = "".join(faults[:1]).partition("@")
        digest = hashlib.sha256()
        for parameter in (each for group in optimizer.param_groups for each in group["params"]):
            digest.update(parameter.detach().float().contiguous().numpy().tobytes())
        os.write(2, f"\nweights: {digest.hexdigest()[:16]}\n".encode())
        if str(next(counts)) == planned:
            for thread in threading.enumerate():
                if thread.name == "reprise-checkpoint":
                    thread.join()
            os.kill(os.getpid(), signal.Signals[f"SIG{name}"])

    register_optimizer_step_post_hook(after_step)


wrapt.register_post_import_hook(watch_steps, "torch")
# NumPy 2 has dropped this name, which iTransformer uses.
wrapt.register_post_import_hook(lambda numpy: setattr(numpy, "Inf", numpy.inf), "numpy")
