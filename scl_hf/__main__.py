"""`python -m scl_hf`, the form that `accelerate launch -m` needs."""

from scl_hf.cli.main import main

main()
