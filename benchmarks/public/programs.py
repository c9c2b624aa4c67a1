"""The scripts, each with settings under which it trains for a few seconds on a CPU."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from benchmarks.public import data

PACKAGES = [
    "ase",
    "configargparse",
    "e3nn==0.4.4",
    "einops",
    "gymnasium==0.29.1",
    "h5py",
    "matplotlib",
    "matscipy",
    "opt_einsum",
    "pandas",
    "prettytable",
    "pyarrow",
    "python-hostlist",
    "reformer-pytorch",
    "rustbpe",
    "scikit-learn",
    "tensorboard",
    "tiktoken",
    "torch-ema",
    "torchvision",
    "tyro",
    "lmdb",
    "orjson",
    "gitpython",
]
COMMITS = {
    "ACEsuit/mace": "667eee4e58d23a38ff5a75122109ec2025809649",
    "karpathy/makemore": "988aa59e4d8fefa526d06f3b453ad116258398d4",
    "karpathy/nanochat": "92d63d4e8bb4df75c3b71618f31ddde2378b2bcd",
    "karpathy/nanoGPT": "3adf61e154c3fe3fca428ad6bc3818b27a3b8291",
    "pytorch/examples": "77f55b912142e11fcfdf5b530231fb9c52f181e8",
    "thuml/iTransformer": "c2426e68ca13f74aaec08045c5c724d8ad328124",
    "vwxyzjn/cleanrl": "fe8d8a03c41a7ef5b523e2e354bd01c363e786bb",
}


@dataclass(frozen=True)
class Program:
    """`command` is what follows `python`, in the repository's `folder`."""

    name: str
    repository: str
    command: str
    add_data: Callable[[Path], None] | None = None
    folder: str = "."
    before: str | None = None
    """A command that prepares the data."""
    faults: str = "TERM@11 KILL@14"
    """Those of the first two attempts, each after so many of its optimizer steps."""
    overrides: tuple[str, ...] = ()


PROGRAMS = (
    Program(
        "nanoGPT",
        "karpathy/nanoGPT",
        "train.py --dataset=stand_in --device=cpu --compile=False --dtype=float32 --n_layer=1 --n_head=2 --n_embd=16 "
        "--block_size=16 --batch_size=2 --gradient_accumulation_steps=2 --dropout=0.1 --max_iters=40 --eval_interval=8 "
        "--eval_iters=2 --warmup_iters=4",
        data.tokens,
        overrides=("script.plain=true",),
    ),
    Program(
        "nanochat",
        "karpathy/nanochat",
        "-m scripts.base_train --device-type=cpu --depth=2 --aspect-ratio=32 --head-dim=32 --max-seq-len=32 "
        "--window-pattern=L --device-batch-size=2 --total-batch-size=128 --num-iterations=32 --eval-every=16 "
        "--eval-tokens=64 --core-metric-every=-1 --sample-every=-1",
        data.documents,
        before="-m scripts.tok_train --vocab-size=320",
    ),
    Program(
        "makemore",
        "karpathy/makemore",
        "makemore.py --max-steps=40 --n-layer=1 --n-embd=16 --num-workers=1",
        data.names,
    ),
    Program(
        "MACE",
        "ACEsuit/mace",
        "-m mace.cli.run_train --name=water --train_file=water.xyz --valid_fraction=0.2 --E0s=average "
        "--hidden_irreps=4x0e --max_ell=1 --correlation=2 --batch_size=4 --valid_batch_size=3 --max_num_epochs=6 "
        "--ema --swa --start_swa=3 --device=cpu --plot=False",
        data.molecules,
    ),
    Program(
        "iTransformer",
        "thuml/iTransformer",
        "run.py --is_training=1 --model_id=a --model=iTransformer --data=custom --root_path=. --data_path=series.csv "
        "--seq_len=12 --label_len=6 --pred_len=6 --d_model=16 --d_ff=16 --e_layers=1 --batch_size=24 "
        "--train_epochs=3 --itr=2 --num_workers=1",
        data.series,
        faults="TERM@11 KILL@27",
    ),
    Program(
        "CleanRL's PPO",
        "vwxyzjn/cleanrl",
        "cleanrl/ppo.py --total-timesteps=384 --num-envs=2 --num-steps=32 --update-epochs=2",
    ),
    Program(
        "CleanRL's DQN",
        "vwxyzjn/cleanrl",
        "-m cleanrl.dqn --total-timesteps=600 --learning-starts=200 --batch-size=16 --target-network-frequency=50",
    ),
    Program(
        "torch's MNIST",
        "pytorch/examples",
        "main.py --batch-size=12 --epochs=4 --no-accel --save-model",
        data.digits,
        "mnist",
    ),
    Program(
        "torch's VAE", "pytorch/examples", "main.py --batch-size=12 --epochs=4 --no-accel", data.digits, "vae"
    ),
    Program(
        "torch's DCGAN",
        "pytorch/examples",
        "main.py --dataset=fake --workers=1 --batchSize=125 --ngf=2 --ndf=2 --nz=4 --niter=3 --manualSeed=1",
        folder="dcgan",
        faults="TERM@19 KILL@18",
    ),
)
