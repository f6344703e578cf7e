"""What a log's values show of its meaning. These tests take plain arrays, so tables and flat arrays share them."""
