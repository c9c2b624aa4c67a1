"""The short element as a Hydra app. Both launchers run it unchanged."""

import hydra
from omegaconf import DictConfig


@hydra.main(version_base="1.3")
def main(config: DictConfig) -> None:
    import short  # Here, so that the submitting side does not pay for torch.

    short.for_submitit(config.number)


if __name__ == "__main__":
    main()
