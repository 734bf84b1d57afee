# This model needs the scl-hf package.
