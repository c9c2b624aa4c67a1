"""`train.py TRACKER`: a script that uses a tracker as it comes. The variable SCALE changes only what it logs."""

import os
import sys
import time

import torch

TRACKER, SCALE = sys.argv[1], float(os.environ.get("SCALE", 1))
torch.manual_seed(0)
model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)

if TRACKER == "tensorboard":
    from torch.utils.tensorboard import SummaryWriter

    writer = SummaryWriter()
    log = writer.add_scalar
elif TRACKER == "wandb":
    import wandb

    wandb.init(project="demo", mode="offline", config={"lr": 0.1})

    def log(name, value, step):
        wandb.log({name: value}, step=step)
else:
    import mlflow

    if TRACKER == "mlflow-files":
        os.environ["MLFLOW_ALLOW_FILE_STORE"] = "true"
        mlflow.set_tracking_uri("mlruns")
    mlflow.set_experiment("demo")
    mlflow.start_run()
    mlflow.log_param("lr", 0.1)
    log = mlflow.log_metric

for step in range(5):
    optimizer.zero_grad()
    (loss := model(torch.randn(4, 2)).square().mean()).backward()
    optimizer.step()
    log("error", loss.item(), step)
    log("clock", time.time() % 1000, step)
log("score", SCALE, 5)
torch.save(model.state_dict(), "model.pt")
if TRACKER == "tensorboard":
    writer.add_histogram("weight", model.weight)
    writer.add_hparams({"lr": 0.1}, {"final": 1.0})
    writer.close()
elif TRACKER.startswith("mlflow"):
    mlflow.log_artifact("model.pt")
    mlflow.end_run()
