"""LoRA adapters, from PEFT's files to the products that they change.

- `peft_config` and `peft_files` read an adapter's folder.
- `targets` lists what a model can adapt, and fits an adapter's matrices to that.
- `slots` keeps room for some adapters on the device. It attaches the `adapters` to the model's weights.
- `grouping` sorts each step's tokens by their adapter's slot.
- `encoder` adapts the encoder of an encoder-decoder, which runs outside the steps.

A *slot* is the room on the device for one adapter.
"""
