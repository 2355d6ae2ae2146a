"""Each way of writing a row-wise loss is chunked, in the model and after it."""

import pytest
import torch
from torch import nn
from torch.nn import functional

from heads import VOCABULARY, assert_close_gradients, language_model, logits_bytes, peak_of, tokens
from lowtide import LowtideError, ORTModule
from twins import Net, Twins, assert_same

COLUMNS = [3, 500, 999]


def log_probabilities(z, y):
    return z.log_softmax(-1).gather(-1, y.unsqueeze(-1))


def tempered_in_place(z, y):
    z = z[:, :-1]
    z /= 0.7
    return log_probabilities(z, y[:, 1:]).mean()


def whole_after_a_write_to_a_view(z, y):
    z[1:, 5:].mul_(2)
    return z.logsumexp(-1).mean()


def banned_words(z, y):
    z[..., 990:] = -torch.inf
    z[:, :, 0] = -1e4
    z[y > 900] = 0.5
    z[z > 1] = 1
    return z.logsumexp(-1).mean()


def overwritten_column(z, y):
    z[..., 7] = z.mean(-1)
    return z.logsumexp(-1).mean()


def policy_gradient(z, y):
    policy = torch.distributions.Categorical(logits=z, validate_args=False)
    return (policy.log_prob(y) + 0.1 * policy.entropy()).mean()


def split_vocabulary(z, y):
    text, image = z.split([600, 400], -1)
    return (text.logsumexp(-1) - torch.cat([image, z[..., :5]], -1).logsumexp(-1)).square().mean()


LOSSES = {
    "two slices": lambda z, y: log_probabilities(z[:, :-1][:, -96:], y[:, -96:]).mean(),
    "row loop": lambda z, y: sum(log_probabilities(a, b).mean() for a, b in zip(z, y)),  # noqa: B905
    "split": lambda z, y: sum(part.logsumexp(-1).mean() for part in z.split(100, 1)),
    "transposed": lambda z, y: functional.cross_entropy(z.transpose(1, 2), y),
    "permuted": lambda z, y: functional.nll_loss(z.permute(0, 2, 1).float().log_softmax(1), y),
    "columns": lambda z, y: z.log_softmax(-1)[..., y[0, :32]].softmax(-1)[..., 0].mean(),
    "listed columns": lambda z, y: z[:, -9:, COLUMNS].exp().mean(),
    "selected columns": lambda z, y: z.index_select(-1, y[0, :9]).exp().mean(),
    "elements": lambda z, y: z.flatten(0, 1).softmax(-1)[range(y.numel()), y.flatten()].mean(),
    "masked rows": lambda z, y: functional.cross_entropy(z[(mask := y > 300)], y[mask]),
    "statistics": lambda z, y: z.std(-1).mean() + z.var() + z.max() + z.norm(dim=-1).mean(),
    "column sums": lambda z, y: z.softmax(-1).mean((0, 1)).square().sum() + z.sum(1).std(),
    "expectation": lambda z, y: (z.softmax(-1) @ torch.linspace(0, 1, VOCABULARY)).square().mean(),
    "normalized": lambda z, y: (z - z.logsumexp(-1, keepdim=True)).exp().amax(2).mean(),
    "chosen": lambda z, y: torch.where(z > 0, z, 0.1 * z).sum((1, 2)).mean(),
    "joined rows": lambda z, y: torch.cat([z[0, 9:], z[2, :50]]).logsumexp(-1).mean(),
    "stacked rows": lambda z, y: torch.stack([z[0, 9:], z[2, :-9]], 1).logsumexp(-1).mean(),
    "distribution": policy_gradient,
    "tempered in place": tempered_in_place,
    "write to a view": whole_after_a_write_to_a_view,
    "banned words": banned_words,
    "overwritten column": overwritten_column,
    "split vocabulary": split_vocabulary,
}


@pytest.fixture(scope="module")
def batch():
    torch.manual_seed(0)
    return tokens(4, 256, ignored=0)


@pytest.mark.parametrize("is_inside", [True, False], ids=["in the model", "after it"])
@pytest.mark.parametrize("name", LOSSES)
def test_it_needs_only_chunks(name, is_inside, batch):
    ids, labels = batch
    model = language_model(loss=lambda _, z, y: LOSSES[name](z, y), bias=True)
    twins = Twins(model, exact=False, memory_budget="min")

    def step(m):
        m.zero_grad()
        loss = m(ids, labels)[0] if is_inside else LOSSES[name](m(ids), labels)
        loss.backward()
        return loss

    first = peak_of(twins.wrapped, step)
    twins.both(step)
    assert_close_gradients(twins, 1e-4)
    twins.assert_native(2)
    assert max(first, peak_of(twins.wrapped, step)) < logits_bytes(ids) / 2


def kl(student, teacher):
    return functional.kl_div(
        (student / 2).log_softmax(-1), (teacher / 2).softmax(-1), reduction="batchmean"
    )


def jsd(student, teacher):
    terms = student.log_softmax(-1), teacher.log_softmax(-1)
    mixture = torch.logsumexp(torch.stack([terms[0] - 0.4, terms[1] - 1.1]), dim=0)
    parts = [functional.kl_div(mixture, t, reduction="none", log_target=True) for t in terms]
    return (parts[0] + parts[1])[:, 1:].sum()


DIVERGENCES = {
    "kl": kl,
    "jsd": jsd,
    "by hand": lambda s, t: (
        (t.softmax(-1) * (t.log_softmax(-1) - s.log_softmax(-1))).sum(-1).mean()
    ),
    "squares": lambda s, t: functional.mse_loss(s[:, :-1], t[:, :-1]),
    "soft labels": lambda s, t: functional.cross_entropy(
        s.flatten(0, 1), t.flatten(0, 1).softmax(-1)
    ),
}


@pytest.mark.parametrize("teacher", ["frozen", "trained"])
@pytest.mark.parametrize("name", DIVERGENCES)
def test_a_loss_of_two_lazy_outputs_needs_only_chunks(name, teacher, batch):
    ids, _ = batch
    students, teachers = (Twins(language_model(), exact=False, memory_budget="min") for _ in "st")

    def step(student):
        other = teachers.wrapped if student is students.wrapped else teachers.plain
        student.zero_grad(), other.zero_grad()
        with torch.set_grad_enabled(teacher == "trained"):
            expected = other(ids)
        loss = DIVERGENCES[name](student(ids), expected)
        loss.backward()
        return loss

    students.both(step)
    assert_close_gradients(students, 1e-4), assert_close_gradients(teachers, 1e-3)
    assert peak_of(students.wrapped, step) < logits_bytes(ids) / 2


@pytest.mark.parametrize("is_inside", [True, False], ids=["in the model", "after it"])
def test_a_stored_teacher_is_not_copied(is_inside, batch):
    ids, _ = batch
    stored = torch.randn(*ids.shape, VOCABULARY).log_softmax(-1)

    def loss(_, z, teacher):
        given = z[:, :-1].log_softmax(-1), teacher[:, 1:]
        return functional.kl_div(*given, log_target=True, reduction="sum")

    def step(m):
        m.zero_grad()
        (m(ids, stored)[0] if is_inside else loss(m, m(ids), stored)).backward()

    twins = Twins(language_model(loss=loss), exact=False, memory_budget="min")
    twins.both(step)
    assert_close_gradients(twins, 1e-4)
    assert peak_of(twins.wrapped, step) < logits_bytes(ids) / 2


def test_a_teacher_inside_the_model_needs_only_chunks(batch):
    def body(m, ids):
        with torch.no_grad():
            expected = m.teacher(ids)
        return jsd(m.student(ids), expected)

    model = Net(body, student=language_model(), teacher=language_model())
    twins, ids = Twins(model, exact=False, memory_budget="min"), batch[0]
    twins.step(ids)
    assert_close_gradients(twins, 1e-4)
    assert peak_of(twins.wrapped, lambda m: m(ids).backward()) < logits_bytes(ids) / 2


def test_an_operand_counts_as_it_was_when_it_was_used(batch):
    ids, _ = batch
    twins = Twins(language_model(), exact=False, memory_budget="min")

    def step(m):
        operand = torch.randn(*ids.shape, VOCABULARY)
        shifted = m(ids) + operand
        operand.zero_()
        return shifted.logsumexp(-1)

    twins.both(step)


@pytest.mark.parametrize("twice", [False, True])
def test_ordinary_operands_get_their_gradients(twice, batch):
    ids, _ = batch
    twins = Twins(language_model(), exact=False, memory_budget="min")

    def step(m):
        m.zero_grad()
        shapes = (), (VOCABULARY,), (4, 1, 1), (256, VOCABULARY)
        operands = [torch.rand(shape, requires_grad=True) for shape in shapes]
        a, b, c, d = operands
        loss = ((m(ids) * a + b) * c - d).logsumexp(-1).square().sum()
        found = torch.autograd.grad(loss, operands, create_graph=twice, retain_graph=True)
        (loss + sum(gradient.square().mean() for gradient in found)).backward()
        return found

    twins.both(step)


def test_a_head_that_grows_is_chunked_once_it_presses():
    model = language_model(loss=lambda _, z, y: LOSSES["transposed"](z, y))
    budget = 4 << 20
    twins = Twins(model, exact=False, memory_budget=budget)
    for length in (8, 10, 300):
        ids, labels = tokens(4, length)
        assert peak_of(twins.wrapped, lambda m: m(ids, labels)[0].backward()) <= budget  # noqa: B023
        twins.step(ids, labels, loss=lambda output: output[0])
        assert twins.report.chunked_regions == (length == 300)


def test_a_plan_is_saved_for_a_graph_that_ends_at_its_head(tmp_path, batch, caplog):
    model = language_model(loss=lambda _, z, y: LOSSES["row loop"](z, y))
    first = ORTModule(model, memory_budget="min")
    first(*batch)[0].backward()
    first.save_plan(tmp_path / "plan.json")
    with pytest.raises(LowtideError, match="ends at the model's head"):
        first.export(tmp_path / "model.onnx")
    second = ORTModule(model, plan=tmp_path / "plan.json")
    assert peak_of(second, lambda m: m(*batch)[0].backward()) < logits_bytes(batch[0]) / 2
    assert "plan.json" not in caplog.text


def test_what_follows_the_head_keeps_its_order_and_its_effects(batch):
    def loss(m, z, y):
        m.seen += z.detach().mean()
        noise = torch.rand(2)
        return LOSSES["transposed"](z, y) * m.scale + noise.sum() * m.seen.clone()

    model = language_model(loss=loss, seen=torch.zeros(()), scale=nn.Parameter(torch.ones(())))
    twins = Twins(model, exact=False, memory_budget="min")
    for _ in range(2):
        output = twins.step(*batch, loss=lambda output: output[0])
    assert twins.report.chunked_regions == 1
    assert_same(output[1], twins.plain(batch[0]), exact=False)
