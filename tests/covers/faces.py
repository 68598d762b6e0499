"""A drawn face that OpenCV's cascades take for one."""

import numpy as np
from PIL import Image, ImageDraw, ImageFilter

SKIN = (224, 172, 140)


def face(side, eyes_open=True, skin=SKIN):
    """An RGBA square, most of which the head fills."""
    image = Image.new("RGBA", (400, 400))
    draw = ImageDraw.Draw(image)

    def shade(share):
        return tuple(round(share * channel) for channel in skin)

    draw.ellipse((45, 0, 355, 300), fill=shade(0.2))
    draw.ellipse((65, 40, 335, 395), fill=skin)
    for x in (145, 255):
        draw.ellipse((x - 42, 150, x + 42, 205), fill=shade(0.7))
        draw.arc((x - 45, 135, x + 45, 185), 200, 340, fill=shade(0.25), width=11)
        if eyes_open:
            draw.ellipse((x - 29, 167, x + 29, 194), fill=(200, 190, 185), outline=shade(0.25), width=3)
            draw.ellipse((x - 14, 166, x + 14, 194), fill=(25, 18, 15))
        else:
            draw.arc((x - 29, 170, x + 29, 194), 10, 170, fill=shade(0.3), width=4)
    draw.ellipse((170, 252, 230, 274), fill=shade(0.6))
    draw.ellipse((148, 303, 252, 328), fill=shade(0.5))
    return image.filter(ImageFilter.GaussianBlur(3)).resize((side, side), Image.Resampling.LANCZOS)


def with_face(ground, left, top, side, **options):
    """`ground` is [H, W, 3]."""
    image, head = Image.fromarray(np.asarray(ground).astype(np.uint8)), face(side, **options)
    image.paste(head, (left, top), head)
    return np.array(image)
