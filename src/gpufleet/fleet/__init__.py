"""The inventory as typed, validated settings."""
