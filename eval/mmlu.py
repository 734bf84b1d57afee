"""The MMLU column of Table 6."""

from table6 import main

main(["mmlu"])
