"""Step 2 of reading a log: what each column means, how the rows are ordered, and how episodes end.

Every guess about a table or about flat arrays is made here, and is recorded with its `Evidence`.
Start at `table_schema.infer_schema`; `columns.assign_roles` has the rules that give a column its role.
`arrays` and `array_ends` do the same for npz and HDF5 files, with the same `usual_names`, `end_rules` and `clues`.
What the evidence leaves open is a doubt, for which the log is refused; see `Notes.doubt`.
"""
