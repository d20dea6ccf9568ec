"""LoRA adapters: reading PEFT's files, and the slots that hold them on the device."""
