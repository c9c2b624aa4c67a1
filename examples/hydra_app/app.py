"""An ordinary Hydra app. It knows nothing of Reprise."""

import logging
from pathlib import Path

import hydra
import torch
from hydra.core.hydra_config import HydraConfig
from omegaconf import DictConfig, OmegaConf

OmegaConf.register_new_resolver("times", lambda left, right: left * right)


@hydra.main(config_path="conf", config_name="config", version_base="1.3")
def main(config: DictConfig) -> float:
    torch.manual_seed(config.seed)
    model = torch.nn.Linear(4, 1)
    optimizer = hydra.utils.instantiate(config.optimizer, model.parameters())
    for _ in range(config.num_steps):
        points = torch.randn(32, 4)
        loss = (model(points).squeeze(1) - points.sum(1)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    logging.info("The loss is %.4g", loss.item())
    torch.save(model.state_dict(), Path(HydraConfig.get().runtime.output_dir, "model.pt"))
    return loss.item()


if __name__ == "__main__":
    main()
