"""What can a drafter without history read from one token's hidden states? For configs/studies/drafter_designs.yaml.

Linear probes on the built-in task name the numbers among the last 8 tokens of an answer, and the next operand that it
has to copy from the question. If they cannot, the target is at fault for a low τ, and not the drafter. The control sees
only the token and its place in the answer.
"""

import argparse
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

import lit_dlm
from lit_dlm.backbone.layout import Layout
from lit_dlm.data.word_problems import MAX_VALUE, generate
from lit_dlm.methods.base import Method

LOOK_BACK, LONGEST_ANSWER, NO_NUMBER = 8, 64, -1
NAMES = [*(f"{distance} back" for distance in range(1, LOOK_BACK + 1)), "next operand"]


def numbers_around(words: list[str]) -> Iterator[list[int]]:
    """For each of an answer's words, the numbers that `NAMES` lists."""
    values = [int(word) if word.isdigit() else NO_NUMBER for word in words]
    operands = [place + 1 for place, word in enumerate(words) if word in ("+", "-")]
    for place in range(len(words)):
        behind = [values[place - distance] if distance <= place else NO_NUMBER for distance in range(1, LOOK_BACK + 1)]
        yield [*behind, next((values[coming] for coming in operands if coming > place), NO_NUMBER)]


@torch.no_grad()
def read(model: Method, split: str, limit: int) -> tuple[dict[str, Tensor], Tensor]:
    """The probes' inputs at each token of the answers, and their labels."""
    states, controls = [], []
    labels: list[list[int]] = []
    layers = range(model.backbone.transformer.config.num_hidden_layers)
    for row in generate(split)[:limit]:
        prompt = model.codec.encode_prompt([{"role": "user", "content": row["question"]}])
        answer = torch.tensor(model.codec.encode_text(row["answer"], special_tokens=False))
        text = torch.cat([torch.tensor(prompt), answer])
        hidden = model.backbone(text, Layout.causal(torch.arange(len(text))), layers=layers)
        states.append(hidden[len(prompt) :].flatten(1))
        places = F.one_hot(torch.arange(len(answer)), LONGEST_ANSWER)
        controls.append(torch.cat([model.backbone.embed(answer), places], dim=-1))
        labels += numbers_around(row["answer"].split())
    return {"states": torch.cat(states), "control": torch.cat(controls)}, torch.tensor(labels)


def probe(inputs: Tensor, labels: Tensor, unseen_inputs: Tensor, unseen_labels: Tensor) -> float:
    """The accuracy of a logistic regression, on the tokens that have such a number."""
    known, asked = labels != NO_NUMBER, unseen_labels != NO_NUMBER
    mean, scale = inputs.mean(0), inputs.std(0).clamp(min=1e-6)
    scaled, layer = (inputs[known] - mean) / scale, torch.nn.Linear(inputs.shape[1], MAX_VALUE + 1)
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def loss() -> Tensor:
        optimizer.zero_grad()
        (value := F.cross_entropy(layer(scaled), labels[known])).backward()
        return value.detach()

    optimizer.step(loss)
    return float((layer((unseen_inputs[asked] - mean) / scale).argmax(-1) == unseen_labels[asked]).float().mean())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("target", nargs="?", default="runs/tiny-autoregressive", help="A run or model folder.")
    parser.add_argument("--limit", type=int, default=1500, help="Problems to fit the probes on.")
    given = parser.parse_args()
    torch.manual_seed(0)
    model = lit_dlm.load(given.target, device="cpu")
    (inputs, labels), (unseen, truth) = (read(model, split, given.limit) for split in ("train", "test"))
    for column, name in enumerate(NAMES):
        found = {kind: probe(inputs[kind], labels[:, column], unseen[kind], truth[:, column]) for kind in inputs}
        print(f"{name:<14}", *(f"{kind} {accuracy:4.0%}" for kind, accuracy in found.items()), sep="  ")


if __name__ == "__main__":
    main()
