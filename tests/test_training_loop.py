"""The training loop against a naive one, which has its own schedule and its own AdamW."""

import math
from contextlib import contextmanager

import naive
import pytest
import synthetic
import torch
from torch.testing import assert_close

from conesep_lib import ConeSepError, Config, Method, training
from conesep_lib._support.digests import derived_seed
from conesep_lib.methods.base import Verdict
from conesep_lib.methods.conesep import ConeSep
from conesep_lib.training import Trainer

COUNT, BATCH, STEPS, EPOCHS, PEAK, SEED = 14, 4, 3, 3, 0.05, 5  # two triplets sit out each epoch


class Sensitive(Method):
    """Its loss depends on everything that the loop decides: the rows, both random streams, the epoch and the step."""

    def __init__(self, *given):
        super().__init__(*given)
        self.scale = torch.nn.Parameter(torch.ones(()))

    def start_epoch(self, composer):
        self.at_start = self.progress + composer.prompt[0].item() + torch.rand((), generator=self.generator)

    def forward(self, composer, batch):
        similarity = self.similarity(composer, batch)
        weights = torch.rand(len(batch), generator=self.generator) + self.epoch
        return {
            "pull": -self.scale * (weights * similarity.diagonal()).mean(),
            "push": (self.progress + self.at_start) * similarity.square().mean(),
        }

    def judge(self, composer):
        verdict = super().judge(composer)
        return Verdict(verdict.similarity, verdict.fidelity, -verdict.similarity)


class Weighted(Sensitive):
    def start_epoch(self, composer):
        super().start_epoch(composer)
        return torch.arange(COUNT) % 3 * 1.0


class Phased(Sensitive):
    def trained_now(self):
        return [self.scale] if self.epoch == 1 else None


def parts(method=Sensitive, device="cpu"):
    config = Config(epochs=EPOCHS, warmup_epochs=1, batch_size=BATCH, learning_rate=PEAK, seed=SEED)
    composer = synthetic.Tiny()
    composer.dropout.p = 0.3
    return composer, method(config, synthetic.tiny_set(COUNT, device=device), composer)


def learning_rate(share_done):
    start, end, along = (PEAK / 25, PEAK, share_done / 0.3) if share_done < 0.3 else (PEAK, 0, (share_done - 0.3) / 0.7)
    return start + (end - start) * math.sin(along * math.pi / 2) ** 2


def train_naively(composer, method):
    """Each epoch's mean terms. Every random stream starts each epoch from its name, the seed and the epoch."""
    everything, history = [*composer.parameters(), *method.parameters()], []
    moments = dict.fromkeys(everything, (0, 0, 0))
    for epoch in range(EPOCHS):
        torch.manual_seed(derived_seed("dropout", SEED, epoch, 0))
        method.generator.manual_seed(derived_seed("method", SEED, epoch))
        method.epoch = method.progress = epoch
        chances, shuffler = method.start_epoch(composer), torch.Generator()
        shuffler.manual_seed(derived_seed("order", SEED, epoch))
        if chances is None:
            order = torch.randperm(COUNT, generator=shuffler)
        else:
            order = torch.multinomial(chances, STEPS * BATCH, replacement=True, generator=shuffler)
        steps = []
        for step in range(STEPS):
            method.progress, rate = epoch + step / STEPS, learning_rate((epoch * STEPS + step) / (EPOCHS * STEPS))
            steps.append(method(composer, method.data.batch(order[step * BATCH : (step + 1) * BATCH])))
            trained = method.trained_now() or everything
            for weights, gradient in zip(trained, torch.autograd.grad(sum(steps[-1].values()), trained), strict=True):
                count, first, second = moments[weights]
                count, first, second = count + 1, 0.9 * first + 0.1 * gradient, 0.98 * second + 0.02 * gradient**2
                moments[weights] = count, first, second
                direction = first / (1 - 0.9**count) / ((second / (1 - 0.98**count)).sqrt() + 1e-8)
                weights.data -= rate * (direction + 0.05 * weights.data)
        history.append({name: naive.mean(terms[name].item() for terms in steps) for name in steps[0]})
    return history


def weights_of(composer, method):
    return [*composer.parameters(), *method.parameters()]


@pytest.mark.parametrize("method", [Sensitive, Weighted, Phased, ConeSep])
def test_each_epochs_losses_and_the_last_weights_equal_a_naive_loops(method):
    ours, theirs = parts(method), parts(method)
    if method is not ConeSep:  # which alone has a gradient for the negative prompt
        for composer, _ in (ours, theirs):
            del composer.negative_prompt
    trainer = Trainer(*ours)
    for expected in train_naively(*theirs):
        assert trainer.train_epoch() == pytest.approx(expected, rel=1e-4)
    assert_close(weights_of(*ours), weights_of(*theirs), rtol=1e-5, atol=1e-5)
    assert trainer.epoch == EPOCHS and not any(module.training for module in ours)


def test_a_resumed_run_equals_an_unbroken_one_to_the_bit():
    unbroken, stopped, resumed = (Trainer(*parts(Phased)) for _ in range(3))
    stopped.train_epoch()
    state = stopped.state()
    untouched = {name: value.clone() for name, value in state.items()}
    assert {"epoch", "composer.gain", "method.scale", "optimizer.0.exp_avg"} < state.keys()  # as checkpoints have them
    resumed.restore(state)
    assert resumed.epoch == 1 and not resumed.composer.training
    assert_close(resumed.fit().state(), unbroken.fit().state(), rtol=0, atol=0)
    assert_close(state, untouched, rtol=0, atol=0)
    assert resumed.epoch == EPOCHS


def test_each_process_draws_its_own_dropout():
    first, second = Trainer(*parts()), Trainer(*parts())
    second.process = 1
    assert first.train_epoch() != second.train_epoch()


def test_the_caller_hears_of_each_step_and_dropout_is_off_after_an_interruption():
    trainer, seen = Trainer(*parts()), []

    def after_step():
        seen.append((trainer.method.progress, trainer.composer.training))
        if len(seen) == 2:
            raise InterruptedError

    with pytest.raises(InterruptedError):
        trainer.train_epoch(after_step)
    assert seen == [(0, True), (1 / 3, True)] and not trainer.composer.training and trainer.epoch == 0


def test_an_epoch_may_be_a_single_step():
    composer = synthetic.Tiny()
    method, batch = ConeSep(Config(batch_size=4), synthetic.tiny_set(4), composer), torch.arange(4)
    before = {name: term.item() for name, term in method(composer, method.data.batch(batch)).items()}
    assert Trainer(composer, method).train_epoch() == pytest.approx(before, rel=1e-4)


def test_a_step_follows_the_sum_of_the_terms_and_returns_them_without_their_graph():
    """AdamW all but ignores the size of a gradient, so the weights alone could not tell a sum from a mean."""
    trainer = Trainer(*parts())
    trainer.method.forward = lambda *_: {"first": 2 * trainer.method.scale, "second": 3 * trainer.method.scale}
    terms = trainer.step(trainer.data.batch(torch.arange(4)))
    assert terms == {"first": 2, "second": 3} and trainer.method.scale.grad == 5
    assert not any(term.requires_grad for term in terms.values())


@pytest.mark.parametrize("method", [Sensitive, ConeSep])
def test_the_verdict_is_the_methods_own_from_a_fixed_seed(method):
    composer, same = parts(method)
    same.generator.manual_seed(derived_seed("verdict", SEED))
    assert_close(vars(Trainer(*parts(method)).judge()), vars(same.judge(composer)), rtol=0, atol=0)


def test_a_small_composer_trains_and_judges_on_one_thread(monkeypatch):
    trainer, wanted = Trainer(*parts()), []
    monkeypatch.setattr(training, "one_thread", contextmanager(lambda small: (yield wanted.append(small))))
    for trainer.composer.is_small in (True, False):
        trainer.train_epoch(), trainer.judge()
    assert wanted == [True, True, False, False]


def test_all_weights_move_to_the_device_of_the_features():
    assert {weights.device.type for weights in Trainer(*parts(device="meta")).model.parameters()} == {"meta"}


@pytest.mark.parametrize("terms", [torch.ones(()), {}, {"float": 1.0}, {"one": torch.ones(()), "rows": torch.ones(4)}])
def test_terms_that_are_not_named_scalars_are_refused(terms):
    trainer = Trainer(*parts())
    trainer.method.forward = lambda *_: terms
    with pytest.raises(ConeSepError, match="forward must return named scalar tensors"):
        trainer.train_epoch()


@pytest.mark.parametrize(
    ("step", "spoil", "message"),
    [
        (1, lambda zero: zero + math.inf, "The loss term 'second', 'third' is not finite at step 2 of epoch 2"),
        (2, torch.sqrt, "The gradient of 'first', 'second', 'third' was not finite at the last step of epoch 2"),
    ],
)
def test_the_first_thing_to_turn_non_finite_is_named(step, spoil, message):
    class Spoilt(Sensitive):
        def forward(self, composer, batch):
            term = spoil(0 * self.scale) if self.progress >= 1 + step / STEPS else self.scale.square()
            return {"first": composer.gain.sum(), "second": term, "third": term}

    with pytest.raises(ConeSepError) as error:
        Trainer(*parts(Spoilt)).fit()
    assert str(error.value) == f"{message}. Lower learning_rate, or raise tau or epsilon."


@pytest.mark.parametrize(
    ("method", "takes_half", "kept"), [(ConeSep, True, True), (ConeSep, False, False), (Sensitive, True, False)]
)
def test_half_precision_reaches_only_a_built_in_method_whose_composer_takes_it(method, takes_half, kept):
    composer, method = parts(method)
    composer.takes_half, images, seen = takes_half, method.data.features.images, set()
    images._held = images._held.half()
    method.register_forward_pre_hook(lambda _, inputs: seen.add(inputs[1].target.dtype))
    Trainer(composer, method).train_epoch()
    assert seen == {torch.float16 if kept else torch.float32}


@pytest.mark.parametrize("learns", [False, True], ids=["nothing learns", "only the method learns"])
def test_an_epoch_with_no_gradient_for_the_composer_is_named(learns):
    trainer = Trainer(*parts())
    trainer.train_epoch()
    trainer.method.forward = lambda *_: {"mine": trainer.method.scale.square() if learns else torch.zeros(())}
    with pytest.raises(ConeSepError, match="the composer got no gradient in epoch 2,"):
        trainer.train_epoch()


@pytest.mark.parametrize("step", range(STEPS))
def test_one_step_with_a_gradient_for_the_composer_is_enough(step):
    trainer, steps = Trainer(*parts()), iter(range(STEPS))
    trainer.method.forward = lambda composer, _: {
        "mine": composer.gain.sum() if next(steps) == step else trainer.method.scale.square()
    }
    assert trainer.train_epoch()["mine"] > 0


@pytest.mark.parametrize(("appears", "noticed"), [(0, 0), (1, STEPS - 1), (STEPS - 1, STEPS - 1)])
def test_a_late_parameter_is_noticed_at_an_epochs_first_step_or_its_last(appears, noticed):
    trainer, steps = Trainer(*parts()), []

    def grow(method, _):
        if len(steps) == appears:
            method.late = torch.nn.Parameter(torch.ones(()))
        steps.append(len(steps))

    trainer.method.register_forward_pre_hook(grow)
    with pytest.raises(ConeSepError, match="method.late appeared"):
        trainer.train_epoch()
    assert steps[-1] == noticed


def test_terms_may_differ_from_step_to_step_and_a_missing_one_counts_as_zero():
    trainer = Trainer(*parts())
    gain = trainer.composer.gain
    steps = iter(
        [
            {"always": 0 * gain.sum() + 1},
            {"always": torch.ones(())},
            {"always": 0 * gain.sum() + 1, "once": 0 * gain.sum() + 6},
        ]
    )
    trainer.method.forward = lambda *_: next(steps)
    assert trainer.train_epoch() == {"always": 1, "once": 2}


def test_weights_and_verdicts_of_the_wrong_length_are_named():
    trainer, whole = Trainer(*parts()), torch.ones(COUNT)
    trainer.method.start_epoch = lambda _: whole[1:]
    with pytest.raises(ConeSepError, match="method: what start_epoch returns must be"):
        trainer.train_epoch()
    for name, fields in {"clean": (whole, whole, whole, whole[1:]), "trust": (whole, whole, None)}.items():
        trainer.method.judge = lambda _, fields=fields: Verdict(*fields)
        with pytest.raises(ConeSepError, match=f"the {name} of judge's Verdict must be"):
            trainer.judge()
    trainer.method.judge = lambda _: whole
    with pytest.raises(ConeSepError, match="judge must return a Verdict"):
        trainer.judge()
