"""`hvd-rl explain`: one page on a policy and its verdict, for someone who has to decide whether to use it."""
