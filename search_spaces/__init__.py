"""Search-space presets."""
