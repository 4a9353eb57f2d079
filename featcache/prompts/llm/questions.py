"""What is asked, and what counts as an answer. A question holds class wording and nothing else."""

import re

import numpy as np

from featcache.prompts.llm.backends import Chat
from featcache.store.cache import EmbeddedPrompts

MOST_WORDS = 40
DESCRIPTION_QUESTIONS = (
    "What does {} look like in an image?",
    "Which colours and textures does {} show?",
    "Which shapes and patterns mark out {}?",
    "How would you recognise {} at a glance?",
    "What would a caption for an image of {} say?",
    "Which visible detail is most typical of {}?",
    "What surrounds {} in an image?",
    "How would an expert describe an image of {}?",
)
# (subject, confuser, attribute)
ATTRIBUTE_EXAMPLES = (
    ("zebra", "horse", "black and white stripes"),
    ("desert", "beach", "dry dunes with no water"),
)
REFUSAL = re.compile(r"(i'm |i am |i cannot|i can't|i don't|sorry|as an ai)", re.IGNORECASE)


def confusable_pairs(
    templates: EmbeddedPrompts, wordings: list[str], count: int
) -> list[tuple[int, int]]:
    """Each class with its `count` nearest by text, both ways round. No image or label is used."""
    text = np.zeros((len(wordings), templates.embedding.shape[1]))
    unit = templates.embedding / np.linalg.norm(templates.embedding, axis=1, keepdims=True)
    np.add.at(text, templates.label, unit)
    text /= np.linalg.norm(text, axis=1, keepdims=True)
    pairs = set()
    for subject, own in enumerate(text):
        nearest = np.argsort(-text @ own, kind="stable").tolist()
        # Nothing in words tells apart two classes that have the same words.
        for other in [at for at in nearest if wordings[at] != wordings[subject]][:count]:
            pairs |= {(subject, other), (other, subject)}
    return sorted(pairs)


def description_chat(wording: str, number: int) -> Chat:
    """With no worked example: a small model would repeat it, whatever it was asked about."""
    question = DESCRIPTION_QUESTIONS[number].format(wording)
    return _chat("Answer in one short sentence about what is visible.", [], question)


def attribute_chat(subject: str, confuser: str) -> Chat:
    question = "Which visible feature does {} have that {} lacks?".format
    examples = [(question(f"a {a}", f"a {b}"), answer) for a, b, answer in ATTRIBUTE_EXAMPLES]
    return _chat("Answer with one short phrase.", examples, question(subject, confuser))


def contrastive_sentence(subject: str, confuser: str, attribute: str) -> str:
    return f"a photo of {subject}, distinguishable from {confuser} by {attribute.rstrip('.')}."


def usable_answer(reply: str) -> str:
    """The reply's first sentence, or nothing if it is empty, a refusal or a ramble."""
    reply = re.sub(r"<think>.*?(</think>|$)", "", reply, flags=re.DOTALL)
    lines = [
        re.sub(r"^(\d+[.)]|[-•])\s+", "", line.strip()).replace("*", "")
        for line in reply.splitlines()
    ]
    first = next((line for line in lines if line and not line.endswith(":")), "")
    sentence = re.split(r"(?<=[.!?])[\"']?\s", first)[0].strip("\"'` ")
    words = re.findall(r"\w+", sentence.lower())
    repetitive = len(set(words)) < len(words) / 2
    if (
        not 0 < len(words) <= MOST_WORDS
        or repetitive
        or REFUSAL.match(sentence)
        or sentence.endswith("?")
    ):
        return ""
    return sentence


def copies_an_example(attribute: str, subject: str) -> bool:
    return any(
        attribute.lower().rstrip(".") == answer and example not in subject.lower()
        for example, _, answer in ATTRIBUTE_EXAMPLES
    )


def _chat(instruction: str, examples: list[tuple[str, str]], question: str) -> Chat:
    chat = [{"role": "system", "content": instruction}]
    for asked, answered in examples:
        chat += [{"role": "user", "content": asked}, {"role": "assistant", "content": answered}]
    return [*chat, {"role": "user", "content": question}]
