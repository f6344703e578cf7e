"""The commands, one file each: parse, call, print. Internal."""
