"""All that executors compute. Imports numpy and nothing heavier."""
