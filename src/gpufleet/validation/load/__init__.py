"""The burn-in: loading GPUs and links, and judging their rates. checks/load.py and checks/bandwidth.py word it."""
