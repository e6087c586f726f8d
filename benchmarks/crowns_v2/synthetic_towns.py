"""Generate synthetic urban scenes with pasted crowns, to cover what the forest plots lack.

The scenes have roofs, roads, cars and lawns, and crowns that are large or darker than the ground.
Images are H x W x 3 floats in 0 to 1, at about 10 cm per pixel. Alpha masks are H x W x 1.

The training data of crowns-v2 depends on the order in which random numbers are drawn.
"""

import numpy as np
from PIL import Image, ImageDraw
from scipy import ndimage

IMAGE_SIZE = 448
#: The town is rendered axis-aligned on a canvas of this size, and then rotated and cropped.
_CANVAS_SIZE = 640
_ROOF_COLORS = [
    (0.65, 0.33, 0.24), (0.5, 0.3, 0.22), (0.45, 0.45, 0.47), (0.75, 0.76, 0.78), (0.9, 0.9, 0.88),
    (0.22, 0.22, 0.25), (0.25, 0.4, 0.65), (0.25, 0.48, 0.4), (0.55, 0.5, 0.42), (0.4, 0.33, 0.3),
]  # fmt: skip
_PAVING_COLORS = [(0.3, 0.3, 0.32), (0.5, 0.5, 0.5), (0.72, 0.7, 0.66), (0.6, 0.57, 0.52)]
_SOIL_COLORS = [(0.62, 0.42, 0.3), (0.7, 0.6, 0.47), (0.42, 0.34, 0.27)]
_GRASS_COLORS = [(0.38, 0.5, 0.27), (0.5, 0.55, 0.33), (0.28, 0.4, 0.24), (0.55, 0.53, 0.38)]
_LEAF_COLORS = [(0.7, 1, 0.55), (0.85, 1, 0.5), (0.75, 1, 0.75), (0.7, 1, 0.9), (0.95, 1, 0.7)]
#: A repeated palette is twice as likely.
_GROUND_PALETTES = [_PAVING_COLORS, _PAVING_COLORS, _SOIL_COLORS, _GRASS_COLORS, _GRASS_COLORS]


def resize_image(image, width, height):
    """Resize an H x W or H x W x C array bicubically to `height` x `width` x C float32."""
    bands = [Image.fromarray(band.astype("f4")) for band in np.atleast_3d(image).transpose(2, 0, 1)]
    return np.dstack([band.resize((width, height), Image.BICUBIC) for band in bands])


def to_uint8(image):
    """Convert floats in 0 to 1 to integers in 0 to 255."""
    return (image.clip(0, 1) * 255).round().astype("u1")


class TownRenderer:
    """Renders one scene.

    Args:
        seed: Determines the scene.
        crown_images: Crops of single real crowns.
        canopy_images: Images of closed canopy, from which foliage texture is cropped.
        ground_images: Images without trees, from which ground texture is cropped.
    """

    def __init__(self, seed, crown_images, canopy_images, ground_images):
        self.rng = np.random.default_rng(seed)
        self.crown_images = crown_images
        self.canopy_images = canopy_images
        self.ground_images = ground_images
        azimuth = self.rng.uniform(0, 2 * np.pi)
        #: A unit vector of (y, x).
        self.shadow_direction = np.array([np.sin(azimuth), np.cos(azimuth)])
        #: The length of a shadow divided by the height of its object.
        self.shadow_length = self.rng.uniform(0.1, 1)
        self.shadow_brightness = self.rng.uniform(0.25, 0.95)
        self.building_probability = self.rng.uniform(0.1, 0.8)

    def render(self):
        """Return the uint8 image, and the K x 4 xyxy boxes of its trees in pixels."""
        rng = self.rng
        self.image = np.zeros((_CANVAS_SIZE, _CANVAS_SIZE, 3), "f4")
        parcels = list(self._split_parcel(0, 0, _CANVAS_SIZE, _CANVAS_SIZE, rng.uniform(90, 330)))
        for parcel in parcels:
            self._draw_ground(*parcel)
        for parcel in parcels:
            self._draw_buildings(*parcel)
            self._draw_small_objects(*parcel)
        rotated = Image.fromarray(to_uint8(self.image)).rotate(rng.uniform(0, 360), Image.BICUBIC)
        margin = (_CANVAS_SIZE - IMAGE_SIZE) // 2
        self.image = np.asarray(rotated, "f4")[margin:-margin, margin:-margin] / 255
        for _ in range(rng.integers(3)):  # Hard negatives: crown-shaped, but without a shadow.
            size = int(rng.uniform(25, 140))
            palette = self._choose([_GRASS_COLORS, _SOIL_COLORS, _PAVING_COLORS])
            patch = self._generate_surface(size, size, palette)
            alpha = self._generate_crown_alpha(size, size)
            self._blend_patch(patch, alpha, *rng.integers(-20, IMAGE_SIZE - 20, 2))
        boxes = self._draw_trees()
        return to_uint8(ndimage.gaussian_filter(self.image, (0.45, 0.45, 0))), boxes

    def _choose(self, items):
        return items[self.rng.integers(len(items))]

    def _sample_color(self, palette):
        """Return a color of `palette`, with jitter in its hue and brightness."""
        color = self._choose(palette)
        return color * np.exp(self.rng.normal(0, 0.04, 3) + self.rng.normal(0, 0.12))

    def _generate_noise(self, width, height, feature_size):
        """Return `height` x `width` x 1 smooth noise, with features of `feature_size` pixels."""
        shape = int(height / feature_size) + 2, int(width / feature_size) + 2
        return resize_image(self.rng.normal(size=shape), width, height)

    def _generate_stripes(self, width, height, period, amplitude):
        """Return a horizontal or vertical sine pattern around 1, as `height` x `width` x 1."""
        coordinates = np.indices((height, width))[self.rng.integers(2)]
        return 1 + amplitude * np.sin(coordinates * 2 * np.pi / period)[..., None]

    def _sample_crop(self, images, width, height, zoom):
        """Return a random crop of one of `images`, rotated and magnified by about `zoom`."""
        image = np.rot90(self._choose(images), self.rng.integers(4))
        crop_shape = np.minimum(np.ceil([height / zoom, width / zoom]), image.shape[:2])
        top, left = self.rng.integers(np.subtract(image.shape[:2], crop_shape) + 1)
        crop_height, crop_width = crop_shape.astype(int)
        return resize_image(image[top : top + crop_height, left : left + crop_width], width, height)

    def _generate_surface(self, width, height, palette, use_real_texture=False):
        texture = 1 + sum(
            self._generate_noise(width, height, feature_size) * self.rng.uniform(0, 0.06)
            for feature_size in (2, 9, 40)
        )
        if use_real_texture:
            zoom = self.rng.uniform(0.7, 1.5)
            ground = self._sample_crop(self.ground_images, width, height, zoom)
            texture = texture * ground / ground.mean(axis=(0, 1))
        return texture * self._sample_color(palette)

    def _split_parcel(self, x, y, width, height, target_size):
        """Split a rectangle recursively. Yield x, y, width and height of each parcel."""
        max_size = target_size * self.rng.uniform(0.6, 1.5)
        if max(width, height) < max_size or min(width, height) < 50:
            yield x, y, width, height
        elif width > height:
            offset = int(width * self.rng.uniform(0.25, 0.75))
            yield from self._split_parcel(x, y, offset, height, target_size)
            yield from self._split_parcel(x + offset, y, width - offset, height, target_size)
        else:
            offset = int(height * self.rng.uniform(0.25, 0.75))
            yield from self._split_parcel(x, y, width, offset, target_size)
            yield from self._split_parcel(x, y + offset, width, height - offset, target_size)

    def _draw_ground(self, x, y, width, height):
        rng, palette = self.rng, self._choose(_GROUND_PALETTES)
        use_real_texture = palette is _GRASS_COLORS or rng.random() < 0.4
        surface = self._generate_surface(width, height, palette, use_real_texture)
        if rng.random() < 0.2:  # Furrows, mowing stripes or slabs.
            period, amplitude = rng.uniform(4, 20), rng.uniform(0, 0.15)
            surface *= self._generate_stripes(width, height, period, amplitude)
        if palette is not _PAVING_COLORS and rng.random() < 0.25:
            surface = self._add_low_vegetation(surface)
        if palette is _PAVING_COLORS and rng.random() < 0.5:  # Dashed road markings.
            surface[:: rng.integers(25, 90), np.arange(width) % 50 < 30] = 0.85
        if rng.random() < 0.5:  # A wall or a fence along one edge.
            color = self._sample_color(_ROOF_COLORS)
            surface[: rng.integers(1, 5)] = color
        self.image[y : y + height, x : x + width] = surface

    def _add_low_vegetation(self, ground):
        """Return `ground` with crops or weeds: as green as trees, but in rows or patches."""
        rng = self.rng
        height, width = ground.shape[:2]
        leaf_noise = self._generate_noise(width, height, rng.uniform(1.5, 4))
        texture = 1 + leaf_noise * rng.uniform(0.05, 0.25)
        cover = self._generate_noise(width, height, rng.uniform(5, 50))
        cover = cover + self._generate_noise(width, height, 3) / 2
        if rng.random() < 0.5:
            cover = cover / 3 + self._generate_stripes(width, height, rng.uniform(5, 16), 1.5) - 1
        vegetation = texture * self._sample_color(_LEAF_COLORS) * rng.uniform(0.25, 0.55)
        alpha = (cover + rng.uniform(-0.3, 1)).clip(0, 1)
        return ground + alpha * (vegetation - ground)

    def _draw_buildings(self, x, y, width, height):
        rng = self.rng
        if rng.random() >= self.building_probability:
            return
        parcel_size = np.array([width, height])
        for _ in range(rng.integers(1, 4)):
            roof_size = (parcel_size * rng.uniform(0.35, 0.95, 2)).astype(int)
            x_offset, y_offset = rng.integers(parcel_size - roof_size + 1)
            roof = self._generate_roof(*roof_size)
            alpha = np.ones((*roof.shape[:2], 1))
            self._draw_with_shadow(roof, alpha, x + x_offset, y + y_offset, elevation=25)

    def _draw_small_objects(self, x, y, width, height):
        rng = self.rng
        for _ in range(rng.poisson(width * height / 7000 * rng.random())):
            car_width, car_height = rng.permutation([18, 43])
            alpha = np.ones((car_height, car_width, 1))
            patch = alpha * self._sample_color(_ROOF_COLORS)
            if rng.random() < 0.3:  # A car, with two dark windows.
                body = patch if car_height > car_width else patch.transpose(1, 0, 2)
                body[10:16, 2:-2] = 0.12
                body[32:37, 2:-2] = 0.12
            else:  # A tank, a parasol, a vent or debris.
                size = int(np.exp(rng.uniform(1.6, 3.8)))
                patch, alpha = self._generate_roof(size, size), np.ones((size, size, 1))
                if rng.random() < 0.35:
                    alpha *= (np.hypot(*_build_unit_grid(size, size)) < 1)[..., None]
            left, top = x + rng.integers(width), y + rng.integers(height)
            self._draw_with_shadow(patch, alpha, left, top, elevation=8)

    def _generate_roof(self, width, height):
        rng = self.rng
        roof = self._generate_surface(width, height, _ROOF_COLORS)
        roof *= self._generate_stripes(width, height, rng.uniform(2.5, 10), rng.uniform(0, 0.13))
        if rng.random() < 0.4:  # Rust and moss.
            stains = (self._generate_noise(width, height, rng.uniform(5, 30)) - 0.2).clip(0, 1)
            roof += stains * (self._sample_color(_ROOF_COLORS) - roof) * rng.random()
        y, x = _build_unit_grid(width, height)
        is_end_face = (1 - abs(x)) * width < (1 - abs(y)) * height
        hipped_faces = np.where(is_end_face, 2 + (x > 0), y > 0)
        # The index of each pixel's face: a flat roof, a gable along either axis, or a hipped roof.
        face_indices = self._choose([np.zeros_like(x), y > 0, x > 0, hipped_faces]).astype(int)
        face_brightness = np.exp(rng.normal(0, 0.2, 4))
        roof *= face_brightness[face_indices, None]
        roof[[0, -1]] *= rng.uniform(0.7, 1.3)
        return roof

    def _blend_patch(self, patch, alpha, x, y):
        """Blend `patch` into the image with its top-left at (x, y). `None` blends a shadow."""
        height, width = alpha.shape[:2]
        x0, y0, x1, y1 = np.clip([x, y, x + width, y + height], 0, len(self.image))
        if x1 <= x0 or y1 <= y0:
            return
        visible = np.s_[y0 - y : y1 - y, x0 - x : x1 - x]
        background = self.image[y0:y1, x0:x1]
        if patch is None:
            foreground = background * self.shadow_brightness * [0.92, 1, 1.12]
        else:
            foreground = patch[visible]
        background += alpha[visible] * (foreground - background)

    def _draw_with_shadow(self, patch, alpha, x, y, elevation):
        """Blend an object that is `elevation` pixels above the ground, after its shadow."""
        y_offset, x_offset = (self.shadow_direction * self.shadow_length * elevation).astype(int)
        self._blend_patch(None, alpha, x + x_offset, y + y_offset)
        self._blend_patch(patch, alpha, x, y)

    def _generate_crown_alpha(self, width, height):
        """Return the alpha mask of an ellipse with a lobed, rough edge."""
        rng = self.rng
        y, x = (axis[..., None] for axis in _build_unit_grid(width, height))
        lobe_noise = self._generate_noise(width, height, width / rng.uniform(2.5, 7))
        lobes = lobe_noise * rng.uniform(0.05, 0.15)
        leaves = self._generate_noise(width, height, rng.uniform(2, 6)) * rng.uniform(0.01, 0.06)
        sharpness = width / rng.uniform(3, 8)
        edge_distance = np.minimum(0.94 - np.hypot(y, x) + lobes, 0.97 - np.maximum(abs(y), abs(x)))
        return ((edge_distance + leaves) * sharpness + 0.5).clip(0, 1)

    def _generate_palm_alpha(self, width, height):
        """Return the alpha mask of fronds that radiate from the center."""
        rng, mask = self.rng, Image.new("F", (200, 200))
        frond_count = rng.integers(11, 22)
        positions = np.arange(frond_count) + rng.normal(0, 0.25, frond_count)
        for angle in positions * 2 * np.pi / frond_count:
            tip = np.exp(1j * angle) * rng.uniform(75, 100)  # Points are complex numbers.
            corners = 100 + 100j + tip * np.array([0, 0.6 + 0.09j, 1, 0.6 - 0.09j])
            ImageDraw.Draw(mask).polygon([(corner.real, corner.imag) for corner in corners], fill=1)
        return resize_image(np.asarray(mask), width, height).clip(0, 1)

    def _generate_tree(self, width, height):
        """Return a crown and its alpha mask: a real crown, or a shaded dome of real foliage."""
        rng, alpha = self.rng, self._generate_crown_alpha(width, height)
        if width < 130 and rng.random() < 0.6:
            similar = [image for image in self.crown_images if 0.6 < width / image.shape[1] < 1.9]
            crown = resize_image(np.rot90(self._choose(similar), rng.integers(4)), width, height)
        else:
            zoom = rng.uniform(0.2, 0.6) * (width / 100) ** 0.5
            crown = self._sample_crop(self.canopy_images, width, height, zoom)
            mean_color = crown.mean(axis=(0, 1))
            crown = mean_color + (crown - mean_color) * rng.uniform(0.5, 1.1)
            crown *= 1 + self._generate_noise(width, height, width / 6) * rng.uniform(0, 0.18)
            y, x = _build_unit_grid(width, height)
            shadow_y, shadow_x = self.shadow_direction
            illumination = -(y * shadow_y + x * shadow_x) * self.shadow_length
            crown *= (1 + 0.45 * illumination - rng.uniform(0, 0.4) * (y**2 + x**2))[..., None]
        if rng.random() < 0.75:
            leaf_color = self._sample_color(_LEAF_COLORS) * rng.uniform(0.18, 0.48)
            mean_color = crown.mean(axis=(0, 1))
            crown = (crown.clip(0) / mean_color) ** rng.uniform(0.9, 1.6) * leaf_color
        if 35 < width < 95 and rng.random() < 0.12:
            alpha = self._generate_palm_alpha(width, height)
            crown = crown * (0.5 + 0.7 * ndimage.gaussian_filter(alpha, (1.5, 1.5, 0)))
        return crown, alpha

    def _sample_trees(self):
        """Return the diameter and the center of each tree, in pixels, with limited overlap."""
        rng, trees = self.rng, []
        median_size = np.exp(rng.uniform(np.log(40), np.log(170)))
        for _ in range(rng.poisson(rng.uniform(0.5, 2.2) * IMAGE_SIZE / median_size)):
            size = np.clip(median_size * np.exp(rng.normal(0, 0.35)), 24, 260)
            center = rng.uniform(0, IMAGE_SIZE, 2)
            if trees and rng.random() < 0.4:  # Adjacent to the previous tree.
                previous_size, previous_center = trees[-1]
                angle = rng.uniform(0, 2 * np.pi)
                distance = (size + previous_size) * rng.uniform(0.38, 0.55)
                center = previous_center + distance * np.array([np.cos(angle), np.sin(angle)])
            if all(
                np.hypot(*(center - other_center)) > 0.37 * (size + other_size)
                for other_size, other_center in trees
            ):
                trees.append((size, center))
        return trees

    def _draw_trees(self):
        """Draw trees, smallest first. Return the boxes of those over a quarter in the image."""
        boxes = []
        for size, center in sorted(self._sample_trees(), key=lambda tree: tree[0]):
            width, height = (size * np.exp(self.rng.normal(0, 0.08, 2))).astype(int)
            x, y = (center - [width / 2, height / 2]).astype(int)
            crown, alpha = self._generate_tree(width, height)
            self._draw_with_shadow(crown, alpha, x, y, elevation=size * 0.5)
            offsets = np.array([0.03, 0.03, 0.97, 0.97]) * [width, height, width, height]
            box = (np.array([x, y, x, y]) + offsets).clip(0, IMAGE_SIZE)
            if np.prod(box[2:] - box[:2]) > 0.25 * width * height:
                boxes.append(box)
        return np.reshape(boxes, (-1, 4))


def _build_unit_grid(width, height):
    """Return each pixel's y and x, scaled to the range -1 to 1."""
    return np.meshgrid(np.linspace(-1, 1, height), np.linspace(-1, 1, width), indexing="ij")
