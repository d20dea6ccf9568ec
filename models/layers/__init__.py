"""The layers that model files are made of. `tritium.layers` exports them for plugins."""
