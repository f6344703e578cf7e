"""How a global count is split among ranks or processes."""


def share(total: int, parts: int, index: int) -> range:
    """Part `index` of `range(total)`. Sizes differ by at most one, the larger ones first."""
    size, larger = divmod(total, parts)
    start = index * size + min(index, larger)
    return range(start, start + size + (index < larger))
