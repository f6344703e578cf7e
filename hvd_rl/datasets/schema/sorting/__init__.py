"""What `order` puts a table's rows in order by: their sort keys, the gaps among those, and the joins of files."""
