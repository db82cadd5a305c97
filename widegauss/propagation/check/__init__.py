"""Whether the closed form holds: by real draws, or by finite differences."""
