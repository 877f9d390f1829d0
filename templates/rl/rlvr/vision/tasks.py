"""Generated pictures, about which a very small model learns to answer in minutes.

To train on pictures of your own, set `data.train` to a file, or write a function like this one.
"""

import random
from collections.abc import Iterator

from PIL import Image, ImageDraw

from rlvr import Task

COLORS = {
    "red": (220, 20, 20),
    "orange": (255, 140, 0),
    "yellow": (250, 235, 20),
    "green": (20, 160, 40),
    "blue": (20, 60, 230),
    "purple": (140, 30, 170),
}
QUESTION = "What color is it? Give a very brief answer."
SIDE = 128


def colored_shapes(count: int = 600, shuffled: bool = False) -> Iterator[Task]:
    """Yield pictures of one shape each. The question is always the same, so only the picture tells.

    Each argument is a key under `data.train` in config.yaml. `shuffled` deals the pictures out at random, as
    a control: no policy can then do better than chance.
    """
    rng = random.Random(0)  # A fixed seed gives a resumed run the same tasks.
    names = list(COLORS)
    answers = [names[number % len(names)] for number in range(count)]
    pictures = [draw_shape(answer, rng) for answer in answers]
    if shuffled:
        rng.shuffle(pictures)

    for picture, answer in zip(pictures, answers, strict=True):
        yield Task([{"role": "user", "content": [picture, QUESTION]}], reference=answer)


def draw_shape(color: str, rng: random.Random) -> Image.Image:
    """Draw a circle or a polygon in a shade of a color, with a random size, place and rotation."""
    shade = tuple(min(255, max(0, value + rng.randint(-15, 15))) for value in COLORS[color])
    radius = rng.randint(SIDE // 3, SIDE // 2)
    center = (rng.randint(radius, SIDE - radius), rng.randint(radius, SIDE - radius))
    corners = rng.choice([4, 5, 6, 60])  # The last is a circle.

    picture = Image.new("RGB", (SIDE, SIDE), "white")
    ImageDraw.Draw(picture).regular_polygon((center, radius), corners, rng.randrange(360), fill=shade)
    return picture
