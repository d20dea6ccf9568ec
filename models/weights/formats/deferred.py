"""The state of a weight in a quantised model before it is loaded."""

from tritium.kernels.runtime.dispatch import Kernels
from tritium.models.weights.formats.base import WeightFormat, placeholder
from tritium.models.weights.slots import frozen


class Deferred(WeightFormat):
    """A placeholder that takes no memory, until the checkpoint's tensors say how the weight is quantised."""

    def __init__(self, kernels: Kernels, shape: tuple[int, ...]) -> None:
        super().__init__(kernels, shape)
        # As a parameter it follows its layer to the meta device, if that belongs to another pipeline stage.
        self.placeholder = frozen(placeholder(shape, kernels.dtype, kernels.device))
