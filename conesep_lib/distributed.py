"""Train a run folder's saved settings on several devices, with the losses taken over the global batch.

    torchrun --nproc-per-node 2 -m conesep_lib.distributed SETTINGS [--run-dir DIR]

Each process composes its share of a batch, and the vectors are gathered. Every process then holds the same
similarities, partition and plan, so no method needs to know that it is distributed.
"""

import argparse
import inspect
import os
from contextlib import ExitStack
from datetime import timedelta
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import load, save
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from conesep_lib._support.devices import choose_device, explaining_memory
from conesep_lib._support.digests import derived_seed
from conesep_lib._support.progress import notice
from conesep_lib._support.storage import read_json, separate
from conesep_lib.composers import Composer
from conesep_lib.config import Config
from conesep_lib.errors import ConeSepError
from conesep_lib.experiment import prepare
from conesep_lib.methods import chosen_method
from conesep_lib.runs import claimed_folder, resumed, train_into
from conesep_lib.runs.folder import RunFolder
from conesep_lib.runs.identity import OWN_CODE, fingerprint
from conesep_lib.training import Objective, Trainer

PATIENCE = timedelta(hours=12)  # the others wait while one process encodes a dataset or evaluates


class _Gather(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, share: Tensor) -> Tensor:
        shares = [torch.empty_like(share) for _ in range(dist.get_world_size())]
        dist.all_gather(shares, share.contiguous())
        return torch.cat(shares)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> Tensor:
        # Summed, because DDP will average the shares where they should add. The processes' gradients
        # differ when gathered vectors are composed again, as TME's are.
        total = gradient.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(total)
        return total.chunk(dist.get_world_size())[dist.get_rank()]


class _Shared(nn.Module):
    """A composer's interface, with the heavy calls split by rows among the processes."""

    query = Composer.query
    query_and_negative = Composer.query_and_negative

    def __init__(self, composer: Composer) -> None:
        super().__init__()
        self.composer = composer
        self.embed_text = composer.embed_text
        self.knows_alignment = composer.knows_alignment

    def compose(self, reference: Tensor, words: Tensor, with_negative: bool = False) -> Tensor:
        share = self.composer.compose(_own_rows(reference), _own_rows(words), with_negative)
        return _Gather.apply(share)[: len(words)]

    def target(self, image: Tensor) -> Tensor:
        return _Gather.apply(self.composer.target(_own_rows(image)))[: len(image)]


def _own_rows(rows: Tensor | None) -> Any:
    """Return this process's share. The last shares wrap round to reach one size, and are cut after gathering."""
    if rows is None:  # a pair's reference
        return None
    size = -(-len(rows) // dist.get_world_size())
    if rows.stride(0) == 0:  # a stand-in, which OwnComposer knows by this
        return rows[:size]
    return rows[(torch.arange(size, device=rows.device) + size * dist.get_rank()) % len(rows)]


def distribute(trainer: Trainer) -> None:
    """Make each of `trainer`'s steps a joint one."""
    shared: Any = _Shared(trainer.composer)
    # Every process computes the same buffers, so no step sends them. Newer versions of torch rename the argument.
    renamed = "forward_sync_buffers" in inspect.signature(DistributedDataParallel).parameters
    unsent: dict[str, Any] = {"forward_sync_buffers" if renamed else "broadcast_buffers": False}
    objective = Objective(shared, trainer.method)
    trainer.loss_terms = DistributedDataParallel(objective, find_unused_parameters=True, **unsent)
    trainer.process = dist.get_rank()


def train_together(config: Config) -> None:
    """Train on all processes. Only the first touches the run folder, so the machines need not share a disk."""
    experiment = prepare(config)
    device = experiment.features.device
    first = dist.get_rank() == 0
    if not _all_equal(derived_seed(fingerprint(experiment), experiment.config.identity | {"data_root": ""}), device):
        raise ConeSepError("The machines differ in settings, data, backbone or code. Give each the same copy.")
    with ExitStack() as stack:
        if first:
            folder = stack.enter_context(claimed_folder(experiment))
            if folder.finished:
                notice(f"{folder.path} is already finished; add --retrain or another --run-dir to train again.")
        if not _all_equal(first and folder.finished, device):  # the others always say False
            return
        if first:
            trainer, progress = resumed(folder, experiment)
        else:
            trainer = experiment.trainer()
        _share_state(trainer)
        distribute(trainer)
        if first:
            train_into(folder, experiment, trainer, progress)
        else:
            with explaining_memory(experiment.config.batch_size):
                trainer.fit()


def _all_equal(value: int, device: torch.device) -> bool:
    extremes = torch.tensor([int(value), -int(value)], device=device)
    dist.all_reduce(extremes, dist.ReduceOp.MAX)
    return bool(extremes[0] == -extremes[1])


def _share_state(trainer: Trainer) -> None:
    """Send the first process's checkpoint to the rest, as safetensors: torch's object collectives unpickle."""
    device = trainer.data.features.device
    content = save(separate(trainer.state())) if dist.get_rank() == 0 else b""
    size = torch.tensor(len(content), device=device)
    dist.broadcast(size, 0)
    buffer = torch.frombuffer(bytearray(content or int(size)), dtype=torch.uint8).to(device)
    dist.broadcast(buffer, 0)
    trainer.restore(load(buffer.cpu().numpy().tobytes()))


def _saved_settings(path: Path) -> Config:
    if path.is_dir():
        return RunFolder(path).settings().replace(run_dir=path)
    saved = read_json(path)
    if not isinstance(saved, dict):
        raise ConeSepError(f'{path} must hold parameters by name, such as {{"sigma": 0.8}}.')
    return Config.stored(saved["config"]) if "config" in saved else Config(**saved)  # as run.json keeps them


def _read_arguments() -> Config:
    parser = argparse.ArgumentParser(prog="torchrun … -m conesep_lib.distributed", description=__doc__)
    parser.add_argument("settings", type=Path, help="a run folder, its run.json, or JSON with 04_train's parameters")
    parser.add_argument("--run-dir", help="where to train; by default the given run folder, which is resumed")
    parser.add_argument("--device", default="auto", choices=["auto", "cpu", "cuda"])
    parser.add_argument("--retrain", action="store_true")
    for name in OWN_CODE:
        parser.add_argument(f"--{name}", help=f"your own {name}, again: code that a run folder names is never run")
    arguments = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start this with torchrun")
    config = _saved_settings(arguments.settings)
    config = config.replace(**{name: getattr(arguments, name) for name in OWN_CODE if getattr(arguments, name)})
    if not chosen_method(config).runs_distributed:
        raise ConeSepError(f"method: {config.method!r} cannot run on several processes. Train it with papermill.")
    cuda = choose_device(arguments.device).type == "cuda"
    device = f"cuda:{os.environ['LOCAL_RANK']}" if cuda else "cpu"
    return config.replace(device=device, run_dir=arguments.run_dir or config.run_dir, retrain=arguments.retrain)


def main() -> None:
    try:
        config = _read_arguments()
        if config.device != "cpu":
            torch.cuda.set_device(choose_device(config.device))
        dist.init_process_group("gloo" if config.device == "cpu" else "nccl", timeout=PATIENCE)
        train_together(config)
        dist.barrier()  # for a finished run too: a process that exits straight after a reduction can abort
        dist.destroy_process_group()
    except ConeSepError as error:
        raise SystemExit(str(error)) from None


if __name__ == "__main__":
    main()
