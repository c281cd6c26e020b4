"""GRPO: groups, advantages, the loss, the step, and the run around them."""
