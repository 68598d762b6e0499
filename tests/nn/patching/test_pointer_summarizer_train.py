import pytest
import torch

import fastdims
from bench.drop_in import repositories
from bench.drop_in.batches import Articles
from bench.drop_in.trainers import pointer_summarizer_trainer
from tests.nn.patching import train_stand_in
from tests.nn.patching.twins import saved_tensor_shapes

pytestmark = pytest.mark.filterwarnings("ignore:optimizer contains a parameter group with duplicate")


@pytest.fixture
def script(summarizer_source, monkeypatch):
    def load(**settings):
        if summarizer_source:
            sizes = {"vocab_size": 40, "emb_dim": 6, "hidden_dim": 10, "trunc_norm_init_std": 0.3}
            return repositories.pointer_summarizer(summarizer_source, "train", **sizes, **settings)
        for name, value in settings.items():
            monkeypatch.setattr(train_stand_in.config, name, value)
        return train_stand_in

    return load


@pytest.mark.parametrize(
    "settings",
    [{}, {"is_coverage": True, "cov_loss_wt": 0.3}, {"max_dec_steps": 3, "max_grad_norm": 0.5, "eps": 1e-3}],
    ids=str,
)
@pytest.mark.parametrize("patch_first", [True, False], ids=["before setup_train", "after it"])
def test_training_follows_the_unpatched_curve(script, settings, patch_first):
    module, batch = script(**settings), Articles.random(4, 6, 4, 40, "cpu").for_pointer_summarizer()

    def curve(patched):
        torch.manual_seed(0)
        trainer = pointer_summarizer_trainer(module)
        if patched and patch_first:
            assert list(fastdims.patch(trainer).swapped) == ["Train"]
        trainer.setup_train()
        if patched and not patch_first:
            assert {"Train", "model.decoder"} < set(fastdims.patch(trainer).swapped)
        return torch.tensor([(trainer.train_one_batch(batch), trainer.norm) for _ in range(20)]).unbind(1)

    losses, norms = curve(patched=False)
    assert losses[-1] < 0.8 * losses[0]
    torch.testing.assert_close(curve(patched=True), (losses, norms), rtol=1e-3, atol=0)


def test_no_distribution_is_kept_for_the_gradient(script):
    trainer = pointer_summarizer_trainer(script())
    batch = Articles.random(7, 6, 4, 40, "cpu").for_pointer_summarizer()
    trainer.setup_train()

    def saved_shapes():
        with saved_tensor_shapes() as shapes:
            trainer.train_one_batch(batch)
        return shapes

    assert (7, 40) in saved_shapes()
    fastdims.patch(trainer)
    assert (7, 40) not in saved_shapes()
    assert fastdims.patch(trainer).left["Train"] == "it is already patched"


class ClipsAllTogether(train_stand_in.Train):
    def clip(self):
        weights = torch.nn.ModuleDict(vars(self.model)).parameters()
        self.norm = torch.nn.utils.clip_grad_norm_(weights, train_stand_in.config.max_grad_norm)


class Logs(train_stand_in.Train):
    def clip(self):
        super().clip()
        self.writer.add_scalar("norm", self.norm)


class Counts(train_stand_in.Train):
    def clip(self):
        super().clip()
        self.steps = getattr(self, "steps", 0) + 1


class TakesTheStep(train_stand_in.Train):
    def train_one_batch(self, batch, step):
        return super().train_one_batch(batch)


@pytest.mark.parametrize(
    ("fork", "reason"),
    [
        (ClipsAllTogether, "its step differs"),
        (Logs, "no attribute 'writer'"),
        (Counts, "its step differs"),
        (TakesTheStep, "takes (batch, step)"),
    ],
)
def test_a_fork_whose_step_differs_is_left(fork, reason):
    trainer = fork()
    assert reason in fastdims.patch(trainer).left["Train"]
    assert type(trainer) is fork
    assert train_stand_in.config.max_grad_norm == 2.0


def test_a_model_that_only_generates_is_left(request):
    checkout = request.config.getoption("--pointer-summarizer") or pytest.skip("needs --pointer-summarizer")
    module = repositories.pointer_summarizer(checkout, "train", vocab_size=40, pointer_gen=False)
    assert "p_gen_linear" in fastdims.patch(pointer_summarizer_trainer(module)).left["Train"]


def test_a_decoder_that_is_left_later_takes_the_original_step():
    class Hooked(train_stand_in.Train):
        def setup_train(self):
            super().setup_train()
            self.model.decoder.out2.register_forward_hook(lambda *_: calls.append(1))

    trainer, calls = Hooked(), []
    assert fastdims.patch(trainer).swapped
    with pytest.warns(UserWarning, match="left model.decoder: its out2 has hooks"):
        trainer.setup_train()
    trainer.train_one_batch(Articles.random(2, 6, 4, 40, "cpu").for_pointer_summarizer())
    assert len(calls) == 4
