"""Every private name and patch of another library that the package needs, each with its reason."""
