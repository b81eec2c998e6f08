"""Find the directions of three concepts in distilgpt2's blocks, and steer it with them.

A component's sign is arbitrary, so a direction that is not oriented may steer the wrong
way.
"""

import itertools

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from anypca import PCA

NAME, STRENGTH = "distilbert/distilgpt2", 0.2
THINGS = "film", "meal", "hotel", "book", "room", "journey", "lecture", "garden"
# The directions are fitted to some pairs of opposites, and tested on another.
CONCEPTS = {
    " good bad": ("wonderful", "horrible", "lovely", "dreadful"),
    " cold hot": ("freezing", "scorching", "chilly", "warm"),
    " small big": ("tiny", "huge", "little", "enormous"),
}

torch.set_grad_enabled(False)
model = AutoModelForCausalLM.from_pretrained(NAME)
tokenizer = AutoTokenizer.from_pretrained(NAME)


def last_states(text: str) -> torch.Tensor:
    output = model(**tokenizer(text, return_tensors="pt"), output_hidden_states=True)
    return torch.cat(output.hidden_states[1:-1])[:, -1]


texts = itertools.product(CONCEPTS.values(), THINGS)
states = [
    last_states(f"The {thing} was {word}") for words, thing in texts for word in words
]
pairs = torch.stack(states).unflatten(0, (len(CONCEPTS), -1, 2))
contrasts = (pairs - pairs.mean(2, keepdim=True)).flatten(
    1, 2
)  # concept, text, block, :
is_first = torch.arange(contrasts.shape[1]) % 2 == 0

fitted = PCA(1, stack_axis=(0, 2)).fit(contrasts)
oriented = fitted.orient(contrasts, is_first)


def preference(words: str, block: int, direction: torch.Tensor) -> float:
    """Return how much likelier the first word is than the second, as a logarithm."""
    step = STRENGTH * pairs[..., block, :].norm(dim=-1).mean() * direction
    with model.transformer.h[block].register_forward_hook(
        lambda *call: call[-1] + step
    ):
        prompt = tokenizer("I think that it is very", return_tensors="pt")
        first, second = model(**prompt).logits[0, -1, tokenizer(words).input_ids]
    return float(first - second)


def count_right(fit: PCA) -> int:
    return sum(
        preference(words, block, direction) > preference(words, block, 0 * direction)
        for words, directions in zip(CONCEPTS, fit.components_, strict=True)
        for block, direction in enumerate(directions)
    )


total, before, after = fitted.n_components_.size, *map(count_right, (fitted, oriented))
print(
    f"Of {total} directions, {after} steer the right way after orient, and {before} before"
)
assert before < after == total
