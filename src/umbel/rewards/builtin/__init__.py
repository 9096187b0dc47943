"""The rewards that come with umbel. `umbel.rewards` exports them."""
