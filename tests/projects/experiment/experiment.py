import json
import logging
import os
from pathlib import Path

import wandb
from config import GLOBAL_CONFIG


class Experiment:
    def __init__(self, config):
        self.config = config

    def train(self):
        seen = {
            "config": self.config,
            "is_global": self.config == GLOBAL_CONFIG,
            "env": self.config.agent.env.name,
        }
        if self.config.uses_mpi:
            from mpi4py import MPI

            seen["all"] = MPI.COMM_WORLD.allgather(seen["env"])
        wandb.log({"reward": wandb.config["agent"]["size"]})
        wandb.summary["best"] = 1
        logging.debug("a detail")
        Path(f"seen-{os.environ['RANK']}.json").write_text(json.dumps(seen))
