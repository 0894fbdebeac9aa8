"""Synthetic product reviews, for running winsum without data. Scores on them do not predict quality on real text."""

import random
from collections.abc import Iterator

from winsum.data_tools.hashing import hash_literal

_PRODUCTS = (
    *("coffee", "green tea", "dog food", "dark chocolate", "olive oil", "granola", "hot sauce", "peanut butter"),
    *("popcorn", "honey", "oatmeal", "pasta", "cat litter", "maple syrup", "beef jerky", "cocoa", "trail mix"),
    *("lemonade", "salsa", "rice", "mustard", "ginger ale", "licorice", "toffee", "soup", "pancake mix", "sea salt"),
    *("almond milk", "marmalade", "cereal"),
)
_POSITIVE_ADJECTIVES = (
    "delicious",
    "fresh",
    "excellent",
    "wonderful",
    "tasty",
    "perfect",
    "smooth",
    "superb",
    "lovely",
    "rich",
)
_NEGATIVE_ADJECTIVES = (
    "stale",
    "bitter",
    "bland",
    "awful",
    "soggy",
    "overpriced",
    "salty",
    "terrible",
    "greasy",
    "disappointing",
)
_PEOPLE = ("my husband", "my sister", "our neighbour", "a colleague", "my daughter", "my father", "a friend")
_OPENING_TEMPLATES = (
    "I ordered this {product} last week.",
    "We bought the {product} for {person}.",
    "This {product} was recommended by {person}.",
    "After reading the reviews I tried this {product}.",
    "I have been looking for {product} for months.",
)
_OPINION_TEMPLATES = (
    "It turned out to be {quality}.",
    "Honestly, it is {quality}.",
    "Everyone here found it {quality}.",
    "The only word for it is {quality}.",
)
_FILLER_TEMPLATES = (
    "The parcel came on a Tuesday.",
    "It comes in a plain brown box.",
    "Our local shop does not stock it.",
    "I shared some with {person}.",
    "We keep it in the pantry.",
    "Delivery took {days} days.",
    "The label lists {days} ingredients.",
)
_ENDINGS = {
    True: (("I will buy it again.", ", will buy again"), ("Highly recommended!", ", highly recommended"), ("", "")),
    False: (("I want a refund.", ", want a refund"), ("Never again!", ", never again"), ("", "")),
}


def generate_reviews(count: int, seed: int = 0) -> list[tuple[str, str]]:
    """Returns (review, title) pairs. A title has the product and an adjective, whose position in the review varies."""
    generator = random.Random(seed)
    pairs = []
    for _ in range(count):
        is_positive = generator.random() < 0.6
        product = generator.choice(_PRODUCTS)
        quality = generator.choice(_POSITIVE_ADJECTIVES if is_positive else _NEGATIVE_ADJECTIVES)
        ending, title_suffix = generator.choice(_ENDINGS[is_positive])
        body = [generator.choice(_OPINION_TEMPLATES), *generator.sample(_FILLER_TEMPLATES, generator.randint(0, 4))]
        generator.shuffle(body)
        template = " ".join([generator.choice(_OPENING_TEMPLATES), *body, ending]).strip()
        person = generator.choice(_PEOPLE)
        days = generator.randint(2, 9)
        title = f"{quality.capitalize()} {product}{title_suffix}"
        pairs.append((template.format(product=product, quality=quality, person=person, days=days), title))
    return pairs


class SyntheticReviews:
    """The `ExampleSource` for training without `--data`."""

    name = "synthetic reviews"

    def __init__(self) -> None:
        self._pairs = generate_reviews(4000)

    def compute_fingerprint(self) -> str:
        return hash_literal(self._pairs)

    def iter_chunks(self) -> Iterator[tuple[list[str], list[list[str]]]]:
        yield [text for text, _ in self._pairs], [[title] for _, title in self._pairs]
