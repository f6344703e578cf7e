"""The saved policy, its exports, and predictions for a table. Internal."""
