"""The `umbel` command. It imports torch only once there is work for it."""
