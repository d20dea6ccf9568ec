"""What `Decoder` asks of a plugin's model file."""

import pytest

import tritium
from tritium.models import registry
from tritium.models.families.dense.llama import Llama


def test_a_model_that_overrides_forward_is_refused_since_the_engine_would_skip_it(tiny, monkeypatch):
    monkeypatch.setitem(registry._registered, False, dict(registry._registered[False]))

    @tritium.register_model("LlamaForCausalLM")
    class Doubled(Llama):
        def forward(self, *arguments):
            return 2 * super().forward(*arguments)

    with pytest.raises(tritium.InputError, match=r"Doubled overrides forward.* use embed and finish"):
        tritium.Engine(tiny, device="cpu")
