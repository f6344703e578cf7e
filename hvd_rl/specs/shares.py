"""How a global count is split among ranks or processes."""


def share(total: int, parts: int, index: int) -> range:
    """Returns part `index` of `range(total)`. The parts' sizes differ by at most one, and the larger come first."""
    base_size, larger_parts = divmod(total, parts)
    start = index * base_size + min(index, larger_parts)
    size = base_size + 1 if index < larger_parts else base_size
    return range(start, start + size)
