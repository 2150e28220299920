"""A dataset: three shapes, drawn in a style of its own in each of three domains.

dgproto train --plugin shapes.py --dataset Shapes --test_envs outlined
"""

import numpy as np
from PIL import Image, ImageDraw

import dgproto_algo as dg

STYLES = {
    "solid": {"fill": "white"},
    "outlined": {"outline": "white", "width": 3},
    "coloured": {"fill": "orange", "outline": "blue"},
}
CORNERS = {"triangle": 3, "square": 4, "disc": 32}


@dg.register_dataset("Shapes", small=True, steps=201, checkpoint_freq=25)
def shapes(data_dir):
    """Return each domain's (image, label) pairs. A torch dataset would do as well as a list."""
    random = np.random.RandomState(0)  # the same images every time, or runs would not compare

    def drawn(shape, style):
        image = Image.new("RGB", (56, 56))
        circle = *random.randint(24, 32, 2).tolist(), random.randint(16, 24)
        ImageDraw.Draw(image).regular_polygon(circle, CORNERS[shape], random.randint(90), **style)
        return image

    return {
        domain: [(drawn(shape, style), shape) for shape in CORNERS for _ in range(100)]
        for domain, style in STYLES.items()
    }
