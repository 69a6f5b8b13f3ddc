import math
import shutil

import pytest
import torch
from torch.testing import assert_close

import lit_dlm
from lit_dlm import Autoregressive, LoRA, PDDStudent, UserError
from lit_dlm.data.batching.batch import Batch
from lit_dlm.engine.sampler import Sampler
from lit_dlm.methods.pdd import module
from lit_dlm.methods.sigma import DiffusionSampler
from tests.methods.sigma.models import B, dense_logits, sigma_model, unit_embeddings
from tests.tiny import chat, documents, random_tokens, stock, tiny, whole_batch

PROMPTS = [random_tokens(length) for length in (3, 8)]


@pytest.fixture
def teacher(tmp_path):
    model = sigma_model()
    model.save(tmp_path / "teacher")
    return model


def student_of(tmp_path, *, trained=False, **settings):
    student = PDDStudent(
        str(tmp_path / "teacher"), **{"steps": 2, "fine_steps": 6, "lora": LoRA(2), "head_size": 8, **settings}
    )
    for parameter in student.parameters() if trained else ():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    return student


def readouts(model, monkeypatch, **settings):
    seen = []
    monkeypatch.setattr(Sampler, "choose", lambda _, logits, __: seen.append(logits) or logits.argmax(-1))
    results = model.generate(PROMPTS, max_new_tokens=2 * B, seed=0, **settings)
    return torch.cat(seen), results


@pytest.mark.parametrize(
    ("guidance", "temperature", "self_conditioning", "equal"),
    [(1, 1, False, True), (2, 1, False, False), (1, 0.9, False, False), (1, 1, True, False)],
)
def test_an_untrained_student_is_ddim_without_steering_or_self_conditioning_and_only_there(
    teacher, tmp_path, monkeypatch, guidance, temperature, self_conditioning, equal
):
    steering = {"guidance": guidance, "score_temperature": temperature}
    ours, results = readouts(student_of(tmp_path, **steering), monkeypatch)
    ddim, _ = readouts(
        teacher, monkeypatch, sampler=DiffusionSampler(steps=2, self_conditioning=self_conditioning, **steering)
    )
    assert torch.allclose(ours, ddim, atol=1e-2) == equal
    assert all(result.stats.forwards == 2 * (2 + 1) for result in results)


@torch.no_grad()
def test_the_loss_follows_the_papers_algorithm(teacher, tmp_path, monkeypatch):
    w, tau = 3, 0.7
    student = student_of(tmp_path, trained=True, guidance=w, score_temperature=tau)
    prompt, reply, noise = random_tokens(3), random_tokens(2 * B), torch.randn(2, 2, B, 16)
    monkeypatch.setattr(module, "stratified_uniform", lambda *_: torch.tensor([0.9, 0.1]))
    monkeypatch.setattr(module, "normal_by_document", lambda *_: noise)
    losses = student(whole_batch(documents(chat(prompt, reply))))

    taught, learnt, E, heads = stock(teacher), stock(student), unit_embeddings(teacher), student.heads
    hidden = []
    learnt.model.register_forward_hook(lambda _, __, output: hidden.append(output[0][0, -B:]))

    def alpha(gamma):
        return (1 + math.exp(gamma)) ** -0.5

    def noised(tokens, gamma, epsilon):
        return (alpha(gamma) * E[tokens] + alpha(-gamma) * epsilon).double()

    def kl(first, second):
        return (first.softmax(-1) * (first.log_softmax(-1) - second.log_softmax(-1))).sum()

    trajectory = readout = 0
    for block, segment in enumerate((1, 0)):
        prefix, tokens, start = prompt + reply[: block * B], reply[block * B :][:B], 6 - 4.5 * segment
        z = noised(tokens, start, noise[block, 0])
        anchor = dense_logits(teacher, learnt, prefix, z, start).softmax(-1) @ E
        h, y = hidden[-1] / hidden[-1].square().mean(-1, keepdim=True).sqrt(), z / alpha(start)
        for node in range(3):
            gamma, at = start - 1.5 * node, (segment, node)
            outputs = (
                torch.nn.functional.silu(h @ heads.first[at] + heads.first_bias[at]) @ heads.last[at]
                + heads.last_bias[at]
            )
            e = torch.exp(2 * outputs[:, :16].tanh()) * anchor + outputs[:, 16:]
            c, u = (
                dense_logits(teacher, taught, prefix, alpha(gamma) * y, gamma, conditional=flag).softmax(-1) @ E
                for flag in (True, False)
            )
            trajectory += (e - (u + w * (c - u))).square().sum() / 3
            y = math.exp(-0.75) * y + (1 - math.exp(-0.75)) * (y + (e - y) / tau)
        z = noised(tokens, -3, noise[block, 1])
        readout += kl(*(dense_logits(teacher, plain, prefix, z, -3) for plain in (taught, learnt)))
    ar = kl(*(plain(torch.tensor([prompt + reply])).logits[0, 2:-1] for plain in (taught, learnt)))
    expected = {"trajectory": trajectory / 8, "readout_kl": readout / 8, "ar_kl": ar / 8}
    expected["loss"] = 5 * expected["trajectory"] + 0.1 * expected["readout_kl"] + 0.3 * expected["ar_kl"]
    assert_close(losses, expected, atol=1e-5, rtol=1e-3, check_dtype=False)


@pytest.mark.usefixtures("teacher")
def test_only_adapters_and_heads_train_and_shares_add_up_even_if_empty(tmp_path):
    student = student_of(tmp_path, trained=True, nodes=2)
    text = documents(*[chat(random_tokens(3, i), random_tokens(5 + i, i)) for i in range(4)])
    whole = student(whole_batch(text))["loss"]
    shares = [student(Batch(text, share, 0))["loss"] for share in (range(1), range(1, 1), range(1, 4))]
    assert_close(sum(shares), whole)
    shares[1].backward()
    with_gradient = {name for name, parameter in student.named_parameters() if parameter.grad is not None}
    assert with_gradient == {name for name, _ in student.named_parameters() if "lora_" in name or "heads." in name}


@pytest.mark.usefixtures("teacher")
def test_a_saved_student_decodes_the_same_without_its_teacher(tmp_path, monkeypatch):
    student = student_of(tmp_path, trained=True, guidance=3, score_temperature=0.7)
    student.save(tmp_path / "student")
    shutil.rmtree(tmp_path / "teacher")
    loaded = lit_dlm.load(tmp_path / "student", device="cpu")
    assert (loaded.steps, loaded.guidance, loaded.score_temperature) == (2, 3, 0.7)
    assert_close(readouts(loaded, monkeypatch)[0], readouts(student, monkeypatch)[0], atol=1e-3, rtol=1e-3)
    with pytest.raises(UserError, match="without the teacher"):
        loaded(whole_batch(documents(chat([1], [2]))))


def test_a_teacher_must_be_a_sigma(tmp_path):
    tiny(Autoregressive).save(tmp_path / "teacher")
    with pytest.raises(UserError, match="must be a trained SigmaContinuous"):
        student_of(tmp_path)
