"""The processors of the Qwen-VL models, which take images and video at their own resolution.

transformers' video processors need torchvision. Here a video's frames go through the image processor instead, with
the video processor's stored settings.
"""

from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np
import torch
from einops import rearrange
from PIL import Image
from torch import Tensor

from tritium.batch.media import Part
from tritium.errors import InputError
from tritium.media.video import Video
from tritium.models.loading.checkpoint import Checkpoint
from tritium.models.multimodal.processors import Processed, Processor


class Qwen2VLProcessor(Processor):
    """The processor of Qwen2-VL and Qwen2.5-VL.

    A patch covers `frames_per_patch` frames, and a square of `merge_size` by `merge_size` patches makes one token.
    """

    transformers_class = "Qwen2VLProcessor"
    modalities = ("image", "video")

    def __init__(self, checkpoint: Checkpoint, config: Any, max_len: int) -> None:
        super().__init__(checkpoint, config, max_len)
        self.patch_size: int = config.vision_config.patch_size
        self.merge_size: int = config.vision_config.spatial_merge_size
        self.frames_per_patch: int = config.vision_config.temporal_patch_size
        self.token_size = self.patch_size * self.merge_size  # the pixels along one side of a token

        settings = _video_settings(checkpoint)
        size = settings.get("size") or self.wrapped.image_processor.size
        self.min_pixels: float = settings.get("min_pixels") or size["shortest_edge"]
        self.max_pixels: float = settings.get("max_pixels") or size["longest_edge"]
        self.min_frames: int = settings.get("min_frames", 4)
        self.max_frames: int = settings.get("max_frames", 768)
        self.normalisation = {name: settings[name] for name in ("image_mean", "image_std") if settings.get(name)}

    def image(self, image: Image.Image) -> Processed:
        """Process an image into one part."""
        text, outputs = self._process("image", images=[image])
        _, patch_rows, patch_columns = outputs["image_grid_thw"][0].tolist()
        grid = (patch_rows // self.merge_size, patch_columns // self.merge_size)
        return Processed(text, [self._part(outputs["pixel_values"], patch_rows, patch_columns, is_video=False)], grid)

    def video(self, video: Video) -> Processed:
        """Process a video into one part for each group of `frames_per_patch` frames."""
        if video.sampled_fps is None:
            sampled_ids = list(range(video.count))
        else:
            sampled_ids = self.sample_frames(video, video.sampled_fps)
        num_repeats = -len(sampled_ids) % self.frames_per_patch  # of the last frame, to fill the last group
        frame_ids = sampled_ids + sampled_ids[-1:] * num_repeats

        height, width = self._frame_size(video, len(frame_ids))
        token_rows = height // self.token_size
        token_columns = width // self.token_size
        tokens_per_group = token_rows * token_columns
        num_tokens = len(frame_ids) // self.frames_per_patch * tokens_per_group
        if num_tokens > self.max_len:
            raise InputError(
                f"its {len(frame_ids)} frames of {width} x {height} make {num_tokens} tokens, and {self.max_len} fit; "
                'give it as {"video": ..., "fps": ..., "max_pixels": ...} with lower values'
            )

        frames = (frame.resize((width, height), Image.Resampling.BICUBIC) for frame in video.frames(frame_ids))
        parts = [
            self._part(patches, token_rows * self.merge_size, token_columns * self.merge_size, is_video=True)
            for patches in self._video_patches(frames)
        ]
        text = self.video_text(frame_ids, video.fps, self.placeholder("video") * tokens_per_group)
        return Processed(text, parts, (token_rows, token_columns), self._time_step(video, len(sampled_ids)))

    def sample_frames(self, video: Video, fps: float) -> list[int]:
        """Return evenly spaced frame indices for about `fps` frames a second, in whole groups if there are enough."""
        frames_at_fps = video.count / video.fps * fps
        bounded = min(max(frames_at_fps, self.min_frames), self.max_frames, video.count)
        num_frames = max(int(bounded // self.frames_per_patch) * self.frames_per_patch, 1)
        return torch.arange(0, video.count, video.count / num_frames).int().tolist()[:num_frames]

    def frame_pixel_limits(self, num_frames: int) -> tuple[float, float]:
        """Return the fewest and the most pixels that one frame may have."""
        return self.min_pixels, self.max_pixels

    def video_text(self, frame_ids: list[int], fps: float, group_text: str) -> str:
        """Return the text that stands for a video, given the placeholders of one group of frames."""
        return group_text * (len(frame_ids) // self.frames_per_patch)

    def _frame_size(self, video: Video, num_frames: int) -> tuple[int, int]:
        """Return the height and width to which frames are resized. Both are multiples of `token_size`."""
        from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

        # `smart_resize` is annotated with whole numbers of pixels, but takes fractions too.
        min_pixels: Any
        max_pixels: Any
        min_pixels, max_pixels = self.frame_pixel_limits(num_frames)
        if video.max_pixels:
            max_pixels = min(max_pixels, video.max_pixels)
        width, height = video.size
        try:
            return smart_resize(height, width, self.token_size, min(min_pixels, max_pixels), max_pixels)
        except ValueError as error:
            raise InputError(f"the model's processor refuses it: {error}") from None

    def _time_step(self, video: Video, num_sampled: int) -> float:
        """Return the M-RoPE positions between two groups of frames, computed in float32 as transformers does."""
        positions_per_second = getattr(self.config.vision_config, "tokens_per_second", None)
        if not positions_per_second:
            return 1.0
        sampled_fps = num_sampled / video.count * video.fps
        seconds_per_group = np.float32(self.frames_per_patch / sampled_fps)
        return float(np.float32(positions_per_second) * seconds_per_group)

    def _video_patches(self, frames: Iterator[Image.Image]) -> Iterator[Tensor]:
        """Yield the patches [patches, channels * frames_per_patch * pixels] of each group of frames.

        The image processor fills a patch's time axis with copies of one image. A video has a frame in each place.
        """
        while group := list(islice(frames, self.frames_per_patch)):
            outputs = self.wrapped.image_processor(group, do_resize=False, return_tensors="pt", **self.normalisation)
            copies = rearrange(
                outputs["pixel_values"],
                "(frames patches) (channels copies pixels) -> copies frames patches channels pixels",
                frames=self.frames_per_patch,
                copies=self.frames_per_patch,
                pixels=self.patch_size**2,
            )
            yield rearrange(copies[0], "frames patches channels pixels -> patches (channels frames pixels)")

    def _part(self, patches: Tensor, patch_rows: int, patch_columns: int, is_video: bool) -> Part:
        """Return the encoder's inputs for an image, or for one group of frames."""
        inputs = {"pixel_values": patches, "grid": torch.tensor([[1, patch_rows, patch_columns]])}
        num_tokens = len(patches) // self.merge_size**2
        inputs["is_video"] = torch.full((num_tokens,), is_video)
        return Part(inputs, cost=len(patches), tokens=num_tokens)


class Qwen3VLProcessor(Qwen2VLProcessor):
    """The processor of Qwen3-VL and Qwen3.5.

    Its limits on pixels are for a whole video, and it writes each group's timestamp into the prompt.
    """

    def replaced(self, modality: str) -> tuple[str, ...]:
        """Return what an item's text may replace. A video's text has its own markers, so it replaces the prompt's."""
        placeholder = self.placeholder(modality)
        if modality == "video":
            return f"<|vision_start|>{placeholder}<|vision_end|>", placeholder
        return (placeholder,)

    def sample_frames(self, video: Video, fps: float) -> list[int]:
        """Return evenly spaced frame indices for about `fps` frames a second, from the first frame to the last."""
        frames_at_fps = int(video.count / video.fps * fps)
        num_frames = min(max(frames_at_fps, self.min_frames), self.max_frames, video.count)
        return np.linspace(0, video.count - 1, num_frames).round().astype(int).tolist()

    def frame_pixel_limits(self, num_frames: int) -> tuple[float, float]:
        """Return one frame's share of the fewest and the most pixels that a video may have."""
        return self.min_pixels / num_frames, self.max_pixels / num_frames

    def video_text(self, frame_ids: list[int], fps: float, group_text: str) -> str:
        """Return the placeholders of each group of frames, after the time at the group's middle."""
        pieces = []
        for start in range(0, len(frame_ids), self.frames_per_patch):
            group = frame_ids[start : start + self.frames_per_patch]
            seconds = (group[0] / fps + group[-1] / fps) / 2
            pieces.append(f"<{seconds:.1f} seconds><|vision_start|>{group_text}<|vision_end|>")
        return "".join(pieces)


def _video_settings(checkpoint: Checkpoint) -> dict[str, Any]:
    """Return the video processor's settings, from whichever of its two possible files has them."""
    processor_config = checkpoint.optional_json("processor_config.json") or {}
    return processor_config.get("video_processor") or checkpoint.optional_json("video_preprocessor_config.json") or {}
