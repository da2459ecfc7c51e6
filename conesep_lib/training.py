"""The one training loop. It knows no method and no dataset by name."""

import math
from collections.abc import Callable

import torch
from torch import Tensor, nn

from conesep_lib._support.devices import one_thread
from conesep_lib._support.digests import derived_seed, seeded
from conesep_lib.composers import Batch, Composer
from conesep_lib.composers.own import load_weights
from conesep_lib.errors import ConeSepError
from conesep_lib.methods import checks
from conesep_lib.methods.base import Method, Verdict

BETAS = (0.9, 0.98)
RISING_SHARE = 0.3  # of the steps, in the one-cycle schedule
REMEDY = "Lower learning_rate, or raise tau or epsilon."


def one_cycle(progress: float) -> float:
    """Give the share of the peak learning rate. It rises from 1/25 and falls to 0, each along half a cosine."""
    if progress < RISING_SHARE:
        return 1 - 0.48 * (1 + math.cos(math.pi * progress / RISING_SHARE))
    return (1 + math.cos(math.pi * (progress - RISING_SHARE) / (1 - RISING_SHARE))) / 2


class Objective(nn.Module):
    """A composer under a method: everything that is learned."""

    def __init__(self, composer: Composer, method: Method) -> None:
        super().__init__()
        self.composer = composer
        self.method = method

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        return self.method(self.composer, batch)


class Trainer:
    """Trains in memory, an epoch at a time."""

    def __init__(self, composer: Composer, method: Method) -> None:
        self.composer = composer
        self.method = method
        self.config = method.config
        self.data = method.data
        self.model = Objective(composer, method).to(self.data.features.device)
        self.loss_terms: Callable[[Batch], dict[str, Tensor]] = self.model
        self.process = 0  # which of several; each draws its own dropout
        self.optimizer = torch.optim.AdamW(
            self.model.parameters(), self.config.learning_rate, BETAS, weight_decay=self.config.weight_decay, fused=True
        )
        # A user's own method may do arithmetic on a batch's features, so it always gets float32.
        self.keeps_half = composer.takes_half and type(method).__module__.startswith("conesep_lib.")
        self.epoch = 0  # how many are done
        self.steps_per_epoch = len(self.data) // self.config.batch_size

    def fit(self) -> "Trainer":
        """Train the epochs that remain."""
        while self.epoch < self.config.epochs:
            self.train_epoch()
        return self

    def train_epoch(self, after_step: Callable[[], object] = lambda: None) -> dict[str, float]:
        """Make one pass in shuffled full batches, leave dropout off, and return each loss term's mean."""
        seed = derived_seed("dropout", self.config.seed, self.epoch, self.process)
        with one_thread(self.composer.is_small), seeded(seed, self.data.features.device):
            return self._train_epoch(after_step)

    def _train_epoch(self, after_step: Callable[[], object]) -> dict[str, float]:
        order = self._start_epoch()
        learners = set(self.composer.learners())
        should_learn = False
        has_learned = False
        steps = []
        self.model.train()
        try:
            for index, batch in enumerate(self.data.batches(order, self.keeps_half)):
                self.method.progress = self.epoch + index / self.steps_per_epoch
                progress = self.method.progress / self.config.epochs
                self.optimizer.param_groups[0]["lr"] = self.config.learning_rate * one_cycle(progress)
                steps.append(self.step(batch))
                if not has_learned:
                    trained = self.method.trained_now()
                    should_learn |= trained is None or not learners.isdisjoint(trained)
                    has_learned = any(weights.grad is not None for weights in learners)
                if index in (0, len(order) - 1):
                    checks.check_all_optimised(self.model, self.optimizer)
                after_step()
        finally:
            self.model.eval()
        if should_learn and not has_learned:
            raise ConeSepError(checks.NO_GRADIENT.format(epoch=self.epoch + 1))
        losses = self._checked_means(steps)
        self.epoch += 1
        return losses

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """Make one update. Nothing here waits for the device."""
        terms = self.loss_terms(batch)
        checks.check_terms(terms)
        self.optimizer.zero_grad()
        loss = torch.stack(list(terms.values())).sum()
        if loss.requires_grad:  # a method may find nothing to learn from in one batch
            loss.backward()
        trained = self.method.trained_now()
        if trained is not None:
            for weights in set(self.model.parameters()) - set(trained):
                weights.grad = None  # the optimiser then passes it over
        self.optimizer.step()
        return {name: term.detach() for name, term in terms.items()}

    def judge(self) -> Verdict:
        """Return the method's view of each training triplet, on the CPU."""
        seed = derived_seed("verdict", self.config.seed)
        self.method.generator.manual_seed(seed)
        with one_thread(self.composer.is_small), seeded(seed, self.data.features.device):
            verdict = self.method.judge(self.composer)
        if not isinstance(verdict, Verdict):
            raise ConeSepError("method: judge must return a Verdict, such as replace(super().judge(composer), ...).")
        for name, values in vars(verdict).items():
            if name != "clean" or values is not None:
                checks.check_rows(f"the {name} of judge's Verdict", values, len(self.data))
        clean = None if verdict.clean is None else verdict.clean.cpu()
        return Verdict(verdict.similarity.cpu(), verdict.fidelity.cpu(), verdict.trust.cpu(), clean)

    def state(self) -> dict[str, Tensor]:
        """Return all that is needed to go on from the end of an epoch."""
        state = {"epoch": torch.tensor(self.epoch), **checks.saved_state(self.model)}
        if self.method.stops_early:  # another machine's trial might choose another number
            state["epochs"] = torch.tensor(self.config.epochs)
        for index, moments in self.optimizer.state_dict()["state"].items():
            state |= {f"optimizer.{index}.{name}": value for name, value in moments.items()}
        return state

    def restore(self, state: dict[str, Tensor]) -> None:
        """Go on from what `state` returned."""
        self.epoch = int(state["epoch"])
        if "epochs" in state:
            self.config = self.method.config = self.config.model_copy(update={"epochs": int(state["epochs"])})
        load_weights(self.model, {key: state[key] for key in state if key.startswith(("composer.", "method."))})
        moments: dict[int, dict[str, Tensor]] = {}
        for key, value in state.items():
            if key.startswith("optimizer."):
                _, index, name = key.split(".")
                moments.setdefault(int(index), {})[name] = value.clone()
        self.optimizer.load_state_dict({**self.optimizer.state_dict(), "state": moments})
        self.model.eval()

    def _start_epoch(self) -> Tensor:
        """Tell the method that an epoch begins, and return the ids of each batch: [steps, B]."""
        seed = self.config.seed
        count = self.steps_per_epoch * self.config.batch_size
        self.method.generator.manual_seed(derived_seed("method", seed, self.epoch))
        self.method.epoch = self.method.progress = self.epoch
        weights = self.method.start_epoch(self.composer)
        generator = torch.Generator().manual_seed(derived_seed("order", seed, self.epoch))
        if weights is None:
            order = torch.randperm(len(self.data), generator=generator)[:count]
        else:
            checks.check_rows("what start_epoch returns", weights, len(self.data))
            order = torch.multinomial(weights.cpu(), count, replacement=True, generator=generator)
        return order.view(self.steps_per_epoch, -1)

    def _checked_means(self, steps: list[dict[str, Tensor]]) -> dict[str, float]:
        """Average each term over the epoch, with 0 for a step that lacks it, and stop if anything is not finite."""
        names = list(dict.fromkeys(name for step in steps for name in step))
        zero = torch.zeros((), device=self.data.features.device)
        values = torch.stack([step.get(name, zero).to(zero.device) for step in steps for name in names])
        values = values.view(len(steps), -1).cpu()  # [steps, terms]
        if not values.isfinite().all():  # one bad step spoils every later one, so the first is the one to name
            step = int((~values.isfinite()).any(1).nonzero()[0])
            bad = ", ".join(repr(name) for name, ok in zip(names, values[step].isfinite(), strict=True) if not ok)
            raise ConeSepError(
                f"The loss term {bad} is not finite at step {step + 1} of epoch {self.epoch + 1}. {REMEDY}"
            )
        if not torch.stack([weights.detach().sum() for weights in self.model.parameters()]).isfinite().all():
            raise ConeSepError(
                f"The gradient of {', '.join(map(repr, names))} was not finite at the last step of epoch "
                f"{self.epoch + 1}. {REMEDY}"
            )
        return dict(zip(names, values.mean(0).tolist(), strict=True))
